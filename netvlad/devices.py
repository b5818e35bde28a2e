"""Which device computes, and in what precision."""

import logging
import re
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from netvlad.errors import InputError, check_choice
from netvlad.work import in_threads

log = logging.getLogger(__name__)

AHEAD = 3  # items made ready for a GPU before it needs them
LARGEST_REUSED_BLOCK = 32 * 2**20 - 2**16  # bytes: just under glibc's limit
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BUILDS = "https://pytorch.org/get-started/"
USE_THE_CPU = "To go on without the GPU, set CUDA_VISIBLE_DEVICES= (empty), or choose the device cpu."


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device that `name` means, checked to be usable. `auto` is a GPU if the machine has one.

    A GPU that torch cannot use is an error, not a slow run.
    """
    if name == "auto":
        name = "cuda" if gpu_count() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"The device '{name}' is not supported: netvlad runs on CPUs and CUDA GPUs. Use auto or cpu.")
    if device.type == "cuda":
        if (device.index or 0) >= gpu_count():
            raise InputError(f"This machine has no device '{name}'. Use auto or cpu.")
        _check_kernels(device)
    return device


def pick_devices(names: str = "auto") -> list[torch.device]:
    """The devices that `names` lists with commas. `auto` is every GPU, or else the CPU."""
    if names == "auto" and gpu_count():
        return [pick_device(f"cuda:{index}") for index in range(gpu_count())]
    return [pick_device(name.strip()) for name in names.split(",")]


def gpu_count() -> int:
    """How many GPUs torch can use. It raises where the driver keeps torch from those that there are."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    reason = " ".join(str(warning.message).split(" Please ")[0] for warning in caught)
    if "too old" in reason or torch.cuda.device_count():  # counting asks the driver itself, not CUDA
        raise InputError(
            f"This machine has a GPU, but torch {torch.__version__} cannot start CUDA {torch.version.cuda} on its "
            f"driver. {reason}\nUpdate the NVIDIA driver, or install torch and torchvision built for the CUDA version "
            f"that nvidia-smi shows, from {BUILDS}\n{USE_THE_CPU}"
        )
    _note_a_build_without_cuda()
    return 0


@cache
def _note_a_build_without_cuda() -> None:
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        log.warning(
            "Note: this machine has NVIDIA's driver, but torch %s is built without CUDA, so no GPU is used. "
            "Install a CUDA build of torch and torchvision from %s",
            torch.__version__,
            BUILDS,
        )


def _check_kernels(device: torch.device) -> None:
    """Machine code (sm) serves later cards of its own generation, and PTX (compute) all later cards."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none under ROCm
    versions = [(kind, (int(major), int(minor))) for kind, major, minor in built]
    card = torch.cuda.get_device_capability(device)
    if not built:
        return
    for kind, version in versions:
        if version <= card and (kind == "compute" or version[0] == card[0]):
            return
    too_old = card < min(version for _, version in versions)
    raise InputError(
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)}, whose compute capability "
        f"is {card[0]}.{card[1]}. Install torch and torchvision built for "
        f"{'CUDA 12.6, which serves cards from 5.0 on' if too_old else 'a newer CUDA'}, from {BUILDS}\n{USE_THE_CPU}"
    )


def pick_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """The type that `precision` names. `auto` is the 16-bit type that this device runs natively, else float32."""
    check_choice("precision", precision, ["auto", *PRECISIONS])
    if precision != "auto":
        return PRECISIONS[precision]
    if device.type == "cuda":
        ampere_or_later = torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if ampere_or_later else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class _TrueFloat32:
    """By default cuDNN rounds float32 to TF32's 10 bits. Its switch is process-wide, so threads share this count."""

    def __init__(self) -> None:
        self.lock, self.users, self.earlier = threading.Lock(), 0, ("tf32", "tf32")

    @contextmanager
    def __call__(self) -> Iterator[None]:
        cudnn: Any = torch.backends.cudnn
        with self.lock:
            if not self.users:
                self.earlier = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
                cudnn.allow_tf32 = False
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    cudnn.allow_tf32 = self.earlier[0] == "tf32"  # which sets both of these
                    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = self.earlier


true_float32 = _TrueFloat32()


@cache
def prime_allocator() -> None:
    """Allocate and free one large block, after which glibc keeps freed activations for reuse.

    Until then it unmaps each one, and faulting the next one in is slow. This changes no setting: any program that frees
    such a block gets the same.
    """
    torch.empty(LARGEST_REUSED_BLOCK, dtype=torch.uint8)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to `device` without making the host wait for it."""
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def send_array(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """`send` for a NumPy array. On a CPU the tensor shares its memory."""
    return send(torch.from_numpy(array), device)


def prefetched[Item, Result](
    device: torch.device, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """`map`, on threads while a GPU computes. On a CPU the two would fight for the cores, so they take turns."""
    return map(function, items) if device.type == "cpu" else in_threads(function, items, AHEAD, AHEAD)
