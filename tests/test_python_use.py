"""As a library in someone else's program: their arrays go in, and their process stays as it was."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import DEVICES
from PIL import Image

import netvlad


@pytest.fixture
def pictures(photos):
    arrays = np.stack([np.asarray(Image.open(photo)) for photo in photos[:3]])
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(f"{number}.png")
    return arrays, [f"{number}.png" for number in range(3)]


@pytest.mark.parametrize("device", DEVICES)
def test_arrays_and_tensors_give_the_vectors_of_a_lossless_file(model_files, pictures, device):
    model, (arrays, files) = netvlad.load(model_files["netvlad"], device), pictures
    tensors, wanted = torch.from_numpy(arrays).permute(0, 3, 1, 2).to(device), model.embed(files)
    mixed = [arrays[0] / 255, tensors[1], files[2]]
    reversed_view = arrays[..., ::-1].copy()[..., ::-1]  # as from OpenCV
    for given in (arrays, tensors, (tensors / 255).requires_grad_(), mixed, reversed_view, np.array(files)):
        assert np.array_equal(model.embed(given), wanted)
    for one in (arrays[0], tensors[0]):
        assert np.array_equal(model.embed(one), model.embed(files[0]))
    Image.fromarray(arrays[0, ..., 0]).save("grey.png")
    for grey in (arrays[0, ..., 0], tensors[0, :1]):
        assert np.array_equal(model.embed(grey), model.embed("grey.png"))


def test_a_map_takes_them(model_files, pictures):
    stored, (arrays, files) = netvlad.Map("map", netvlad.load(model_files["netvlad"], "cpu")), pictures
    assert stored.add(arrays, names=["a", "b", "c"]) == 3
    assert stored.add([torch.from_numpy(arrays[0]).permute(2, 0, 1), Image.open(files[1])]) == 0
    assert [matches[0].name for matches in stored.search(arrays[1], rerank=3)] == ["b"]
    assert stored.photo(2).startswith(b"\xff\xd8")


@pytest.mark.parametrize(
    ("given", "way_out"),
    [
        (np.zeros((3, 32, 48), np.uint8), "moveaxis"),
        (torch.zeros(32, 48, 3), "movedim"),
        (np.zeros((5, 32, 48), np.uint8), r"\(B, H, W, 3\)"),
        (np.full((32, 48, 3), 200.0), "Divide by 255"),
        (torch.full((3, 32, 48), -1.5), "normalising"),
        (torch.full((3, 32, 48), torch.nan), "from 0 to 1"),
        (np.zeros((32, 48, 3), np.int64), "uint8"),
        (np.zeros((0, 48, 3), np.uint8), "no pixels"),
        ([[1, 2]], "not list"),
    ],
)
def test_what_is_ambiguous_is_refused(given, way_out):
    with pytest.raises(netvlad.InputError, match=way_out):
        netvlad.model.as_list(given)


UNTOUCHED = """
import ctypes, gc, logging, os, random, signal, sys, warnings
import cv2, faiss, matplotlib, numpy, pillow_heif, scipy.spatial, timm, torch  # what they do on import is theirs
from PIL import Image, ImageFile

Image.init()
pillow_heif.from_pillow(Image.open(sys.argv[2])).save("a.heic")

def state():
    cudnn = torch.backends.cudnn
    return {
        "random": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()),
        "threads": (torch.get_num_threads(), cv2.getNumThreads(), faiss.omp_get_max_threads()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "cudnn": (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.benchmark),
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, sorted(Image.OPEN)),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "matplotlib": repr(dict.items(matplotlib.rcParams)),
        "environment": (dict(os.environ), list(sys.path), gc.get_threshold()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }

def forbid_mallopt(event, arguments):
    assert not (event == "ctypes.dlsym" and arguments[1] == "mallopt")

sys.addaudithook(forbid_mallopt)
torch.backends.cudnn.rnn.fp32_precision = "ieee"
before = state()
import netvlad
netvlad.Map, netvlad.Classifier, netvlad.read
netvlad.fit("test_convnext-vlad", sys.argv[2:], words=2, pixels=3072, weights="random").save("fitted")
netvlad.load("fitted")
stored = netvlad.Map("map", netvlad.load(sys.argv[1]))
stored.add([*sys.argv[2:], "a.heic"])
stored.search(sys.argv[2], rerank=2)
with netvlad.devices.true_float32():
    pass
after = state()
print([(name, before[name], after[name]) for name in before if after[name] != before[name]])
"""


def test_importing_loading_and_fitting_change_nothing_process_wide(model_files, photos):
    pytest.importorskip("pillow_heif")
    ran = subprocess.run(
        [sys.executable, "-c", UNTOUCHED, model_files["netvlad"], *photos[:2]], capture_output=True, text=True
    )
    assert ran.stdout.strip() == "[]", ran.stderr
