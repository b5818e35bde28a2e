#!/bin/sh
# Every GPU check. It needs no network, and of NETVLAD_DATA only sceaux_castle and sacre_coeur.
set -e
cd "$(dirname "$0")/.."
python -m pytest -m cuda
python benchmarks/layer.py
python benchmarks/embed.py random
python benchmarks/paper_epoch.py
