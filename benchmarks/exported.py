"""A trained ResNet18 model in ONNX Runtime, in float32 and int8, beside the plain pipeline: `exported.py MODEL`."""

import sys

import numpy as np
import onnxruntime
import torch
from common import SCRATCH, command, data, show, side_by_side, timed
from plain import plain_embed, plain_network

import netvlad
from netvlad.evaluation.measure import search_and_score
from netvlad.images.batches import group_by_shape
from netvlad.images.decode import decode
from netvlad.images.find import images_in
from netvlad.places.folders import read_folders
from netvlad.retrieval.descriptors import Descriptors
from netvlad.work import in_threads

BATCH = 8  # as the plain pipeline's


def open_session(path):
    """On as many threads as torch, and so the plain pipeline, has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options)


def embed(session, model, paths):
    """Files to vectors (n, d)."""
    images = list(in_threads(lambda path: decode(path, model.sizing), paths))
    vectors = np.empty((len(paths), model.dim), np.float32)
    for rows in group_by_shape((image.shape for image in images), BATCH):
        pixels = np.stack([images[row] for row in rows]).transpose(0, 3, 1, 2)
        vectors[rows] = session.run(None, {"images": np.divide(pixels, 255, dtype=np.float32, order="C")})[0]
    return vectors


def compare_speed(session, model, paths):
    network, size = plain_network("resnet18"), model.sizing((341, 256))
    plain, ours = side_by_side(lambda: plain_embed(network, paths, *size), lambda: embed(session, model, paths))
    rows = [["plain pipeline", "float32", 1000 * plain / len(paths), 1]]
    rows.append(["ONNX Runtime", "int8", 1000 * ours / len(paths), plain / ours])
    show(["the same images", "backbone in", "ms an image", "ratio"], rows)


def time_and_recall(session, model, split):
    """Milliseconds an image, and R@1."""
    seconds, vectors = timed(embed, session, model, split.paths)
    with Descriptors(len(vectors), model.dim, SCRATCH) as stored:
        stored.fill([vectors])
        return 1000 * seconds / len(vectors), search_and_score(model, split, stored).recall(1)


def main(model_file):
    model, test = netvlad.load(model_file, "cpu", "float32"), read_folders(data("london")).split("test")
    files = {precision: SCRATCH / f"{precision}.onnx" for precision in ("float32", "int8")}
    print(command("export", model_file, "-o", files["float32"]).output)
    print(command("export", model_file, "-o", files["int8"], "--int8", data("london/images/train/database")).output)
    sessions = {precision: open_session(file) for precision, file in files.items()}

    mixed = [images_in(data(name))[0] for name in ("gardens_point", "dvd_covers", "sceaux_castle")]
    shapes = {decode(path, model.sizing).shape for path in mixed}
    cosine = np.vecdot(embed(sessions["float32"], model, mixed), model.embed(mixed)).min()
    print(f"Cosine to PyTorch on photos of {len(shapes)} sizes: {cosine:.7f}")
    compare_speed(sessions["int8"], model, test.paths[:160])
    rows = [[name, files[name].stat().st_size / 1e6, *time_and_recall(sessions[name], model, test)] for name in files]
    show(["london test", "MB", "ms an image", "R@1"], rows)


if __name__ == "__main__":
    main(sys.argv[1])
