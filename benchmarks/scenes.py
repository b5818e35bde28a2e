"""`netvlad classify` on scene15, beside bag of words on OpenCV and scikit-learn: `scenes.py [plain] [METHOD]...`.

Each side is a whole process, imports included. Under `taskset -c 0`, the CPU seconds are those of one thread.
"""

import resource
import sys
from pathlib import Path

from common import PRECISION, data, experiment, python, show

TRAIN, TEST = data("scene15/train"), data("scene15/test")


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(method):
    """Accuracy, seconds by the clock, CPU seconds and peak megabytes."""
    before = cpu_seconds_of_children()
    if method == "plain":
        ran = python(Path(__file__).with_name("plain_bow.py"), TRAIN, TEST)
        accuracy = float(ran.output)
    else:
        ran, metrics = experiment("classify", f"train={TRAIN}", f"test={TEST}", f"method={method}")
        accuracy = metrics["accuracy"]
    return accuracy, ran.seconds, cpu_seconds_of_children() - before, ran.megabytes


figures = {method: measure(method) for method in sys.argv[1:] or ["plain", "bow", "pyramid", "vlad"]}
rows = [[method, PRECISION if method == "vlad" else "float32", *figures[method]] for method in figures]
show(["method", "features in", "accuracy", "seconds", "CPU seconds", "MB"], rows)
if {"plain", "bow"} <= figures.keys():
    _, clock, cpu, _ = (plain / ours for plain, ours in zip(figures["plain"], figures["bow"], strict=True))
    print(f"\nbow is {clock:.1f}x as fast as plain by the clock, and {cpu:.1f}x in CPU time, both in float32.")
