"""What the benchmarks share: the data, clocks and floors."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from netvlad.devices import pick_device, pick_dtype
from netvlad.features import winograd
from netvlad.work import CORES

DEVICE = pick_device()
GPU = DEVICE.type == "cuda"
REHEARSAL = "NETVLAD_REHEARSAL" in os.environ  # cuda.py on the simulated card, where sizes must be small
PRECISION = str(pick_dtype(DEVICE)).removeprefix("torch.")  # of backbones
CPU_TIME = "NETVLAD_CPU_TIME" in os.environ  # on a busy machine: count CPU seconds of all threads, not the clock's
CLOCK = "CPU seconds" if CPU_TIME else "seconds"
_scratch = tempfile.TemporaryDirectory(prefix="netvlad-benchmark-")
SCRATCH = Path(_scratch.name)


def data(name):
    if "NETVLAD_DATA" not in os.environ:
        sys.exit("Set NETVLAD_DATA to the folder that docs/benchmarks.md describes.")
    return Path(os.environ["NETVLAD_DATA"], name).absolute()


def timed(function, *arguments, **options):
    """Seconds, and the result."""
    clock = time.process_time if CPU_TIME else time.perf_counter
    start = clock()
    result = function(*arguments, **options)
    if GPU:
        torch.cuda.synchronize()
    return clock() - start, result


def side_by_side(*functions, rounds=3):
    """The best time of each. They take turns, so that a busy moment hits all alike."""
    return [min(times) for times in zip(*([timed(f)[0] for f in functions] for _ in range(rounds)), strict=True)]


def matrix_rate():
    """Operations a second in a large matrix product, at the precision that backbones use here."""
    side = 8192 if GPU and not REHEARSAL else 2048
    square = torch.randn(side, side, device=DEVICE).to(pick_dtype(DEVICE))
    return 10 * side**3 / side_by_side(lambda: [square @ square for _ in range(5)])[0]


def operations(function):
    """Of plain convolutions, so that a floor means the same on any device."""
    with FlopCounterMode(display=False) as counter, mock.patch.object(winograd, "is_faster", return_value=False):
        function()
    return counter.get_total_flops()


class Finished(NamedTuple):
    seconds: float
    megabytes: float
    output: str


# A child's peak memory starts at its parent's, so a small process in between does the measuring.
MEASURE = """import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(code)"""


def python(*arguments, check=True):
    """A whole process: its time, peak memory and standard output."""
    ran = subprocess.run(
        [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)], capture_output=True, text=True
    )
    if check and ran.returncode:
        sys.exit(ran.stderr)
    *output, figures = ran.stdout.splitlines()
    clock_seconds, cpu_seconds, megabytes = map(float, figures.split())
    return Finished(cpu_seconds if CPU_TIME else clock_seconds, megabytes, "\n".join(output))


def command(*arguments, check=True):
    return python("-m", "netvlad", *arguments, check=check)


def experiment(*arguments, folder=None):
    """A Hydra command, and its metrics."""
    folder = folder or tempfile.mkdtemp(dir=SCRATCH)
    return command(*arguments, f"output_dir={folder}"), json.loads(Path(folder, "metrics.json").read_text())


def record(what, value, unit="", target=None):
    """A figure for cuda.py's table. `target` is the least that it should be."""
    if "NETVLAD_FIGURES" in os.environ:
        with Path(os.environ["NETVLAD_FIGURES"]).open("a") as file:
            print(json.dumps({"what": what, "value": float(value), "unit": unit, "target": target}), file=file)


def show(headers, rows):
    name = torch.cuda.get_device_name() if GPU else f"{CORES} CPU cores"
    print(f"\n{name}, {PRECISION}, torch {torch.__version__}{', in CPU time' if CPU_TIME else ''}")
    print(tabulate(rows, headers, "github", floatfmt=".2f"), flush=True)
