"""Decode on threads, batch by shape, and hand results back in order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
import torch

from netvlad import signals
from netvlad.devices import prefetched, send
from netvlad.images.decode import Source, UnreadableImage, decode
from netvlad.images.extraction import expect_frames
from netvlad.images.sizing import Sizing
from netvlad.images.survey import decoded_size, read_all
from netvlad.resources import free_memory
from netvlad.work import in_threads, progress

CPU_BATCH_PIXELS = 350_000  # activations stay in the processor's cache
GPU_BATCH_PIXELS = 10_000_000
MAX_GPU_BATCH = 256
BYTES_A_PIXEL = 3 * 64 * 4  # at the widest: VGG's 64 float32 channels, as input, output and cuDNN's workspace


def batch_size(sizing: Sizing, device: torch.device) -> int:
    """How many images pass through a network at once. On a GPU, no more than half of its free memory holds."""
    if device.type == "cpu":
        return max(CPU_BATCH_PIXELS // sizing.pixels, 1)
    return fitting_batch(_full_gpu_batch(sizing), BYTES_A_PIXEL * sizing.pixels, free_memory(device) // 2)


def fitting_batch(batch: int, bytes_each: float, room: int) -> int:
    """`batch`, halved until it fits. cuDNN plans each new shape anew, so it should not follow every change in room."""
    while batch > 1 and batch * bytes_each > room:
        batch //= 2
    return batch


def _full_gpu_batch(sizing: Sizing) -> int:
    return min(max(GPU_BATCH_PIXELS // sizing.pixels, 1), MAX_GPU_BATCH)


def group_by_shape(shapes: Iterable[Hashable], most: int) -> list[list[int]]:
    """Indices, in groups of at most `most` that share a shape. Nothing is padded or squeezed to fit."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        groups[shape].append(index)
    return [group[start : start + most] for group in groups.values() for start in range(0, len(group), most)]


def load_windows[Loaded](
    load: Callable[[Source], Loaded], images: Sequence[Source], sizing: Sizing, overlap: bool, label: str
) -> Iterator[list[Loaded]]:
    """`load` of each image, on threads, a few hundred at a time. With `overlap`, loading runs ahead."""
    expect_frames(images)
    window = 2 * _full_gpu_batch(sizing)
    span = max(len(images), 1) if overlap else window
    spans = (images[start : start + span] for start in range(0, len(images), span))
    loaded = chain.from_iterable(in_threads(load, part, ahead=window) for part in spans)
    with progress(label, len(images)) as bar:
        for start in range(0, len(images), window):
            try:
                items = list(islice(loaded, window))
            except UnreadableImage:
                read_all(decoded_size, images[start:])  # raises, naming all the damaged ones
                raise
            yield items
            bar.update(len(items))


def map_batches[Result](
    function: Callable[[torch.Tensor], Iterable[Result]],
    images: Sequence[Source],
    sizing: Sizing,
    device: torch.device,
    grey: bool = False,
    label: str = "Embedding",
) -> Iterator[list[Result]]:
    """Apply `function`, which turns uint8 pixels (B, H, W, C) into B results, to every image.

    Yields the results of one window of images after another, in input order.
    """
    most = batch_size(sizing, device)

    def stack(arrays: list[np.ndarray]) -> list[tuple[list[int], torch.Tensor]]:
        batches = []
        for rows in group_by_shape((array.shape for array in arrays), most):
            pixels = torch.empty(len(rows), *arrays[rows[0]].shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
            np.stack([arrays[row] for row in rows], out=pixels.numpy())
            batches.append((rows, pixels))
        return batches

    windows = load_windows(lambda image: decode(image, sizing, grey), images, sizing, device.type != "cpu", label)
    for batches in prefetched(device, stack, windows):
        results: dict[int, Result] = {}
        for rows, pixels in batches:
            signals.check()
            with torch.no_grad():
                results.update(zip(rows, function(send(pixels, device)), strict=True))
        yield [results[row] for row in range(len(results))]
