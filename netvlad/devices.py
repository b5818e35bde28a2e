"""Which device computes, and in what precision."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch

from netvlad.errors import InputError, check_choice
from netvlad.work import Item, Result, in_threads

AHEAD = 3  # items made ready for a GPU before it needs them
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"This machine has no device '{name}'. Use auto or cpu.")
    return device


def pick_devices(names: str = "auto") -> list[torch.device]:
    """For `auto`, every GPU."""
    if names == "auto" and torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [pick_device(name.strip()) for name in names.split(",")]


def pick_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """For `auto`, the 16-bit type that the hardware runs natively, else float32."""
    check_choice("precision", precision, ["auto", *PRECISIONS])
    if precision != "auto":
        return PRECISIONS[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


@cache
def reuse_freed_memory() -> None:
    """By default glibc unmaps each freed image or activation, and faulting the next one in can cost a fifth more."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 64 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to `device` without making the host wait for it."""
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def beside(device: torch.device, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on threads while a GPU computes. On a CPU the two would fight for the cores, so they take turns."""
    return map(function, items) if device.type == "cpu" else in_threads(function, items, AHEAD, AHEAD)
