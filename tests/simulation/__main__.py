import runpy
import sys
from pathlib import Path

from simulation import install
from simulation.memory import card

install()
try:
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    print(f"Simulated card: peak {card.peak / 1e6:,.0f} MB. The host waited at:", file=sys.stderr)
    print(*(f"{count:8}  {where}" for where, count in card.waits.most_common(8)), sep="\n", file=sys.stderr)
