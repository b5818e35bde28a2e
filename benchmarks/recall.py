"""Train on london, then read its test split and gardens_point: `recall.py FOLDER SEEDS [OVERRIDES]`."""

import sys
from pathlib import Path

import numpy as np
from common import data, experiment, show
from plain import reference_milliseconds

folder, seeds, overrides = Path(sys.argv[1]), range(int(sys.argv[2])), sys.argv[3:]
london = ["data=folders", f"data.root={data('london')}"]
night = [
    "data=route",
    f"data.database={data('gardens_point/day_right')}",
    f"data.queries={data('gardens_point/night_right')}",
]
print(f"Plain float32 ResNet18 takes {reference_milliseconds():.1f} ms an image here.")
rows = []
for seed in seeds:
    ran, trained = experiment("train", *london, f"seed={seed}", *overrides, folder=folder / str(seed))
    model, test = f"model={folder}/{seed}/model.safetensors", trained["methods"]["netvlad"]
    route = experiment("eval", model, *night, "baselines=[]")[1]["methods"]["netvlad"]
    unknown = test.get("unknown_places", {"precision": np.nan, "recall": np.nan})
    recalls = [trained["validation"]["recall"]["1"], test["recall"]["1"], test["recall"]["5"], route["recall"]["1"]]
    rows.append([ran.seconds, ran.megabytes, *recalls, unknown["precision"], unknown["recall"]])
headers = ["seed", "seconds", "MB", "val R@1", "test R@1", "test R@5", "night R@1", "unknown: precision", "recall"]
show(headers, [*([seed, *row] for seed, row in zip(seeds, rows, strict=True)), ["mean", *np.mean(rows, 0)]])
for name, places in {"london": london, "night": [*night, "baselines=[]"]}.items():
    compared, _ = experiment("eval", f"model={folder}/0/model.safetensors", *places, "rerank=20", folder=folder / name)
    print(f"\n{compared.output}\neval took {compared.seconds:.0f} s")
