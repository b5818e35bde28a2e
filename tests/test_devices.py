"""GPUs that torch cannot use, described through stand-ins for what the driver tells it."""

import threading
import warnings
from pathlib import Path

import pytest
import torch
from conftest import refused

from netvlad import InputError
from netvlad.devices import pick_device, pick_devices, pick_dtype, true_float32
from netvlad.training.trainer import create_trainer

TOO_OLD = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020). Please update your GPU "
    "driver by downloading and installing a new version."
)


@pytest.fixture
def cards(monkeypatch):
    def install(*capabilities, built="sm_75 sm_80 sm_90 sm_100"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index or 0])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)

    return install


@pytest.mark.parametrize(("warns", "counted"), [(True, 0), (False, 1)])
def test_an_old_driver_is_named_before_any_work(monkeypatch, warns, counted):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warns and warnings.warn(TOO_OLD, stacklevel=1)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
    for name in ("train", "eval"):
        message = refused(name)
        assert "Update the NVIDIA driver" in message and ("found version 12020" in message) == warns
    with pytest.raises(InputError, match="driver"):
        pick_devices()
    assert not list(Path().iterdir()) and pick_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("card", "built", "advice"),
    [
        ((6, 1), "sm_75 sm_80 compute_80", "CUDA 12.6"),
        ((12, 0), "sm_75 sm_90", "a newer CUDA"),
        ((8, 0), "sm_75 sm_86", "a newer CUDA"),
        ((8, 9), "sm_75 sm_80", None),
        ((12, 0), "sm_90 compute_90", None),
        ((10, 3), "sm_90a sm_100", None),
        ((9, 0), "gfx90a gfx942", None),
    ],
)
def test_a_card_needs_kernels_for_its_generation(cards, card, built, advice):
    cards(card, built=built)
    if advice:
        assert advice in refused("train") and advice in refused("eval")
    else:
        assert pick_device().type == "cuda"


def test_only_the_chosen_cards_decide(cards, monkeypatch):
    cards((6, 1), (7, 5), (8, 6))
    assert [pick_dtype(pick_device(name)) for name in ("cuda:1", "cuda:2")] == [torch.float16, torch.bfloat16]
    monkeypatch.setattr("pytorch_lightning.Trainer", lambda **options: type("Trainer", (), {"strategy": None}))
    options = {"accelerator": "auto", "precision": "auto", "num_nodes": 1}
    for devices, precision in (([2], "bfloat16"), ([1], "float16"), ([2, 1], "float16")):
        assert create_trainer(options | {"devices": devices}, Path())[1] == precision


def test_apples_gpu_is_refused(model_files, photos):
    assert "runs on CPUs and CUDA GPUs" in refused(
        "embed", model_files["netvlad"], photos[0], "-o", "e.npz", "--device=mps"
    )


def test_tf32_stays_off_until_the_last_thread_is_done():
    entered, leave = threading.Event(), threading.Event()

    def other():
        with true_float32():
            entered.set()
            leave.wait(10)

    thread = threading.Thread(target=other)
    with true_float32():
        thread.start()
        entered.wait(10)
    during = torch.backends.cudnn.allow_tf32
    leave.set()
    thread.join()
    assert not during and torch.backends.cudnn.allow_tf32
