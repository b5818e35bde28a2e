"""A network split into a frozen trunk and a trained top."""

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from netvlad.devices import true_float32
from netvlad.errors import check_choice
from netvlad.features.local import Extractor, LocalFeatures, cell_centres
from netvlad.features.stages import STAGES


def stages_in(layer: str, names: Sequence[str], option: str, also: Sequence[str] = ()) -> list[int]:
    """The stages that a name covers: `layer3.1` is one block, `layer3` all of that layer's, `layer3.-1` its last."""
    group, _, from_end = layer.partition(".-")
    if from_end.isdigit():
        return stages_in(group, names, option)[-int(from_end) :][:1]
    check_choice(option, layer, dict.fromkeys([*also, *(name.split(".")[0] for name in names), *names]))
    return [index for index, name in enumerate(names) if layer in (name, name.split(".")[0])]


class Backbone(Extractor):
    """`stages` holds each stage's name, kind and arguments; `mean` and `std` are on the 0 to 255 scale.

    Stages from `first_trained` on form the top. Their pretrained weights are kept beside the trained
    ones, so that baselines can run on the original network with no download, sharing the trunk's work.
    """

    def __init__(
        self,
        stages: Sequence[dict[str, Any]],
        mean: Sequence[float],
        std: Sequence[float],
        first_trained: int | None = None,
    ) -> None:
        super().__init__()
        self.names = [stage["name"] for stage in stages]
        built = [STAGES[stage["kind"]](**stage["args"]) for stage in stages]
        self.stages = nn.ModuleList(built).requires_grad_(False)
        self.dim, self.stride = built[-1].dim, math.prod(stage.stride for stage in built)
        self.config = {"stages": list(stages), "mean": list(mean), "std": list(std)}
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32), persistent=False)
        self.std = nn.Buffer(torch.tensor(std, dtype=torch.float32), persistent=False)
        self.compute_dtype = torch.float32
        self.pretrained = nn.ModuleList()
        self._keep_pretrained(len(stages) if first_trained is None else first_trained)
        self.trunk_depth = self.first_trained

    @property
    def first_trained(self) -> int:
        return len(self.stages) - len(self.pretrained)

    def _keep_pretrained(self, first: int) -> None:
        for stage in reversed(list(self.stages)[first : self.first_trained]):
            self.pretrained.insert(0, copy.deepcopy(stage).requires_grad_(False))
        self.config["first_trained"] = self.first_trained

    def train_from(self, layer: str) -> None:
        """Freeze what lies below `layer`. `all` trains the whole network, `none` no part of it."""
        covered = stages_in(layer, self.names, "backbone.train_from", also=["all", "none"])
        self.trunk_depth = covered[0] if covered else 0 if layer == "all" else len(self.stages)
        self._keep_pretrained(self.trunk_depth)
        for index, stage in enumerate(self.stages):
            stage.requires_grad_(index >= self.trunk_depth)

    def without_last_stage(self) -> "Backbone":
        """The same weights up to the last stage but one, if that has the same grid."""
        kept = len(self.stages) - (self.stages[-1].stride == 1)
        shorter = Backbone(self.config["stages"][:kept], self.config["mean"], self.config["std"])
        shorter.stages, shorter.compute_dtype = self.stages[:kept], self.compute_dtype
        return shorter.to(self.mean.device)

    def trunk(self, pixels: Tensor) -> Tensor:
        """Pixels (B, H, W, 3) to the frozen part's output, channels last. An empty trunk keeps the pixels."""
        if self.trunk_depth == 0:
            return pixels
        with torch.no_grad():
            return self._run(self.stages[: self.trunk_depth], self._normalise(pixels))

    def top(self, hidden: Tensor, pretrained: bool = False) -> Tensor:
        """The trunk's output to descriptors (B, N, D), through the trained or the pretrained weights."""
        if self.trunk_depth == 0:
            hidden = self._normalise(hidden)
        x = self._run(self.pretrained if pretrained else self.stages[self.trunk_depth :], hidden)
        return x.flatten(1, 2) if x.ndim == 4 else x[:, 1:]  # the class token is no local feature

    def forward(self, pixels: Tensor) -> LocalFeatures:
        return self.locate(self.top(self.trunk(pixels)), pixels)

    def locate(self, descriptors: Tensor, pixels: Tensor) -> LocalFeatures:
        rows, columns = (side // self.stride for side in pixels.shape[1:3])
        return LocalFeatures(descriptors, cell_centres(rows, columns, pixels.device, pixels.shape[0]))

    def _normalise(self, pixels: Tensor) -> Tensor:
        # Whole rows of mean and std vectorise; broadcasting three values at a time is five times slower.
        mean, std = (values.repeat(pixels.shape[2], 1) for values in (self.mean, self.std))
        return (pixels - mean).div_(std)

    def _run(self, stages: Iterable[nn.Module], x: Tensor) -> Tensor:
        mixed = self.compute_dtype != torch.float32
        x = x.to(self.compute_dtype) if x.ndim == 4 else x
        x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x
        autocast = torch.autocast(x.device.type, self.compute_dtype if mixed else None, enabled=mixed)
        with autocast, true_float32() if x.is_cuda and not mixed else nullcontext():
            for stage in stages:
                x = stage(x)
        return x.permute(0, 2, 3, 1) if x.ndim == 4 else x
