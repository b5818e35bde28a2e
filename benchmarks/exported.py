"""A trained ResNet18 model in ONNX Runtime, in float32 and int8: `exported.py MODEL`."""

import sys

import numpy as np
import onnxruntime
from common import SCRATCH, command, data, show, side_by_side, timed
from plain import plain_embed, plain_network

import netvlad
from netvlad.evaluation.measure import judge
from netvlad.images.batches import group_by_shape
from netvlad.images.decode import decode
from netvlad.images.find import images_in
from netvlad.places.folders import read_folders
from netvlad.retrieval.descriptors import Descriptors
from netvlad.work import in_threads

model, test = netvlad.load(sys.argv[1], "cpu", "float32"), read_folders(data("london")).split("test")
print(command("export", sys.argv[1], "-o", SCRATCH / "float32.onnx").output)
print(
    command("export", sys.argv[1], "-o", SCRATCH / "int8.onnx", "--int8", data("london/images/train/database")).output
)
exact, rough = (onnxruntime.InferenceSession(SCRATCH / f"{name}.onnx") for name in ("float32", "int8"))


def embed(session, paths, sizing=model.sizing):
    images, vectors = (
        list(in_threads(lambda path: decode(path, sizing), paths)),
        np.empty((len(paths), model.dim), np.float32),
    )
    for rows in group_by_shape((image.shape for image in images), 16):
        batch = np.stack([images[row].transpose(2, 0, 1) for row in rows]).astype(np.float32) / 255
        vectors[rows] = session.run(None, {"images": batch})[0]
    return vectors


mixed = [images_in(data(name))[0] for name in ("gardens_point", "dvd_covers", "sceaux_castle")]
shapes = {decode(path, model.sizing).shape for path in mixed}
print(
    f"Cosine to PyTorch on photos of {len(shapes)} sizes: {(embed(exact, mixed) * model.embed(mixed)).sum(1).min():.7f}"
)
network, paths = plain_network("resnet18"), test.paths[:160]
plain, ours = side_by_side(
    lambda: plain_embed(network, paths, *model.sizing((341, 256))), lambda: embed(rough, paths), rounds=2
)
rows = [["plain pipeline", 1000 * plain / len(paths)], ["int8, same images", 1000 * ours / len(paths), plain / ours]]
for name, session in (("float32", exact), ("int8", rough)):
    seconds, vectors = timed(embed, session, test.paths)
    with Descriptors(len(vectors), model.dim, SCRATCH) as stored:
        stored.fill([vectors])
        recall = judge(model, test, stored).recall(1)
    rows.append([f"{name}, london test", 1000 * seconds / len(vectors), None, recall])
show(["", "ms an image", "ratio", "R@1"], rows)
