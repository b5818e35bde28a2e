"""Every GPU check in one table: `cuda.sh [--rehearse]`.

The most telling parts run first, each in a process of its own, and one that fails or overruns costs only itself.
Of NETVLAD_DATA it reads london, sceaux_castle and sacre_coeur. With timm's resnet18.safetensors beside that
folder, it needs no network. `--rehearse` runs it all at a small size on the simulated card.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

CHECKOUT = Path(__file__).absolute().parents[1]
BUDGET = 465  # seconds for all parts, which keeps the whole under 8 minutes
NAME_THE_GPU = """import torch
from netvlad.devices import pick_device
print(torch.cuda.get_device_name(pick_device("cuda")), "with torch", torch.__version__)"""


class Checks:
    def __init__(self, folder, rehearsing):
        self.folder, self.rehearsing, self.start = folder, rehearsing, time.monotonic()
        self.rows, self.failed = [], False
        self.python = [sys.executable, *(["-m", "simulation"] if rehearsing else [])]
        paths = [str(CHECKOUT), str(CHECKOUT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "NETVLAD_FIGURES": str(folder / "figures")}
        if rehearsing:
            self.variables["NETVLAD_REHEARSAL"] = "1"

    def run(self, part, limit, *arguments):
        """Whether the part passed. The figures that it recorded are kept either way."""
        print(f"\n== {part}", file=sys.stderr, flush=True)
        start, figures = time.monotonic(), self.folder / "figures"
        figures.write_text("")
        limit = None if self.rehearsing else max(min(limit, BUDGET - (start - self.start)), 1)
        command = [*self.python, *map(str, arguments)]
        with subprocess.Popen(command, cwd=CHECKOUT, env=self.variables, stdout=sys.stderr, process_group=0) as process:
            try:
                result = f"FAILED with exit code {code}" if (code := process.wait(limit)) else "passed"
            except subprocess.TimeoutExpired:
                result = "FAILED by running out of time"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        self.rows.append([part, f"{time.monotonic() - start:.0f} s", "", result])
        for line in figures.read_text().splitlines():
            self.add(**json.loads(line))
        self.failed |= result != "passed"
        return result == "passed"

    def add(self, what, value, unit="", target=None):
        judged = target is not None and not self.rehearsing
        verdict = ("met" if value >= target else "MISSED") if judged else ""
        self.rows.append([f"- {what}", f"{value:,.1f}{unit}", "" if target is None else f">= {target}{unit}", verdict])

    def real_photos(self, data):
        weights, out = data.parent / "resnet18.safetensors", self.folder / "run"
        london = ["data=folders", f"data.root={data / 'london'}"]
        options = [f"backbone.weights={weights}"] if weights.exists() else []
        if self.rehearsing:
            options += ["backbone.pixels=19200", "trainer.max_epochs=1", "+trainer.limit_train_batches=20"]
        if self.run("train.py on london", 90, "train.py", *london, *options, f"output_dir={out}"):
            trained = json.loads((out / "metrics.json").read_text())
            self.add("validation R@1 before training", trained["training"]["epochs"][0]["recall@1"])
            self.add("validation R@1", trained["validation"]["recall"]["1"])
        model = [f"model={out}/model.safetensors", "rerank=20"] if (out / "model.safetensors").exists() else options[:1]
        if self.run("eval.py on london", 90, "eval.py", *london, *model, "split=val", f"output_dir={out}/eval"):
            for name, method in json.loads((out / "eval/metrics.json").read_text())["methods"].items():
                self.add(f"{name}, validation R@1", method["recall"]["1"])


def main():
    if sys.argv[1:] not in ([], ["--rehearse"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(Path(folder), rehearsing=bool(sys.argv[1:]))
        gpu = "The simulated card, so the times and ratios mean nothing"
        if not checks.rehearsing:
            found = subprocess.run(
                [sys.executable, "-c", NAME_THE_GPU], env=checks.variables, capture_output=True, text=True
            )
            if found.returncode:
                sys.exit(f"There is no GPU to check: {found.stderr.rpartition('Error: ')[2]}")
            gpu = found.stdout.strip()
        if "NETVLAD_DATA" not in os.environ:
            sys.exit("Set NETVLAD_DATA to the folder that docs/benchmarks.md describes.")
        checks.variables["NETVLAD_DATA"] = str(data := Path(os.environ["NETVLAD_DATA"]).absolute())
        processes = "0" if checks.rehearsing else "auto"
        checks.run("CUDA tests", 180, "-m", "pytest", "-q", "-m", "cuda", "-n", processes, "--tb=short")
        checks.real_photos(data)
        checks.run("The paper's epoch", 100, "benchmarks/paper_epoch.py")
        checks.run("Embedding", 90, "benchmarks/embed.py", "random")
        checks.run("A step by place", 60, "benchmarks/place_step.py")
        checks.run("The layer", 30, "benchmarks/layer.py")
        if not checks.rehearsing:
            checks.run("The paper's epoch at Pitts30k's size", 150, "benchmarks/paper_epoch.py", "7416", "--ours-only")
    print(f"\n{gpu}. {time.monotonic() - checks.start:.0f} s in all.\n")
    print(tabulate(checks.rows, ["Check", "Measured", "Target", "Result"], "github", disable_numparse=True))
    sys.exit(checks.failed)


if __name__ == "__main__":
    main()
