"""Backbones in float32 on a CPU, with Winograd's convolutions and with torch's alone. The weights are random."""

import argparse
import time
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from tabulate import tabulate

from netvlad import NetVLAD
from netvlad.features import winograd
from netvlad.features.options import backbone_options
from netvlad.features.pretrained import create_backbone
from netvlad.model import Model

HEIGHT, WIDTH = 256, 336
TRUNK_BATCH, TRAINING_BATCH = 4, 47  # as in the default training run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
arguments = parser.parse_args()
clock = time.process_time if arguments.cpu_time else time.perf_counter
images = np.random.default_rng(0).integers(256, size=(8, HEIGHT, WIDTH, 3), dtype=np.uint8)


def model_of(preset):
    options = backbone_options({"name": preset})
    backbone = create_backbone(options.name, options.output_layer, options.final_relu, "random")
    return Model(backbone.sizing(HEIGHT * WIDTH), backbone, NetVLAD(64, backbone.dim)).place("cpu", "float32")


def timed(function):
    start = clock()
    result = function()
    return 1000 * (clock() - start), torch.as_tensor(result).flatten().double()


def compare(what, function):
    plain, ours = [], []
    for _ in range(arguments.rounds):
        with patch.object(winograd, "is_faster", lambda *_: False):
            milliseconds, expected = timed(function)
        plain.append(milliseconds)
        milliseconds, result = timed(function)
        ours.append(milliseconds)
    return what, min(plain), min(ours), min(plain) / min(ours), 1 - torch.cosine_similarity(result, expected, 0)


def gradients(backbone, hidden):
    weights = [weight for weight in backbone.parameters() if weight.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(backbone.top(hidden).square().sum(), weights)])


backbone = model_of("resnet18").features
backbone.train_from("auto")
pixels = torch.from_numpy(images[:TRUNK_BATCH])
hidden = backbone.trunk(pixels)[torch.arange(TRAINING_BATCH) % TRUNK_BATCH]
rows = [
    compare(f"resnet18: trunk, {TRUNK_BATCH} images", partial(backbone.trunk, pixels)),
    compare(f"resnet18: top, {TRAINING_BATCH} images", partial(torch.no_grad(backbone.top), hidden)),
    compare("resnet18: top, forward and backward", partial(gradients, backbone, hidden)),
]
for preset in ("resnet18", "resnet50", "vgg16"):
    model = model_of(preset)
    rows.append(compare(f"{preset}: embed, {len(images)} images", partial(model.embed, images)))
    rows.append(compare(f"{preset}: embed, one image", partial(model.embed, images[0])))

print(f"{WIDTH} x {HEIGHT}, {torch.get_num_threads()} threads, torch {torch.__version__}")
headers = ["", "torch ms", "Winograd ms", "ratio", "1 - cosine"]
print(tabulate(rows, headers, "github", floatfmt=["", ".0f", ".0f", ".2f", ".0e"]))
