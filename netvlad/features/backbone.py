"""A CNN or a vision transformer as a local feature extractor, split into a frozen trunk and a trained top."""

import copy
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netvlad.devices import true_float32
from netvlad.errors import InputError
from netvlad.features.layers import layers_of, prefix_rows, timm_network
from netvlad.features.local import Extractor, LocalFeatures, cell_centres
from netvlad.features.own import rebuild
from netvlad.features.stages import STAGES
from netvlad.images.sizing import Sizing

log = logging.getLogger(__name__)

MIN_CELLS = 2  # on each side of the grid, for networks that run their own modules
TRAINED_BLOCKS = {"residual": 1, "conv": 3}  # by default: a ResNet's last block, and VGG's conv5
OTHER_TRAINED_BLOCKS = 2  # of any other kind
TRAINED_SHARE = 0.25  # of the weights of a timm network that cannot be cut: about its last two blocks


def stages_in(layer: str, names: Sequence[str], option: str, also: Sequence[str] = ()) -> list[int]:
    """The indices of the stages that `layer` covers, among their `names`.

    `layer3.1` is one block, `layer3` all of that layer's, and `layer3.-1` its last. For an unknown layer, the error
    names the `option` that gave it and lists the choices, `also` among them.
    """
    group, _, from_end = layer.partition(".-")
    if from_end.isdigit():
        last_ones = stages_in(group, names, option)[-int(from_end) :]
        return last_ones[:1]
    covered = [index for index, name in enumerate(names) if f"{name}.".startswith(f"{layer}.")]
    if not covered:
        groups = [name.split(".")[0] for name in names]
        choices = dict.fromkeys(["auto", *also, *groups, *names])
        raise InputError(f"Unknown {option} '{layer}'. Choose from: {', '.join(choices)}.")
    return covered


class Backbone(Extractor):
    """A chain of stages from uint8 pixels (B, H, W, 3) to local features (B, N, D), one for each cell of its last map.

    The first stages are the frozen trunk, whose output training caches. The rest are the top, which is trained.

    - `stages`: each stage's name, kind and arguments, as a model file lists them.
    - `mean`, `std`: the input normalisation, on the scale from 0 to 255.
    - `first_trained`: the first stage that has been trained. From there on the pretrained weights are kept beside the
      trained ones, so that baselines can run on the original network with no download, sharing the trunk's work.
    - `network`: None for the presets' families, whose stages are in `stages.py`. Other backbones run a network's own
      modules. This then holds its "timm" name or the description of the user's "own", its "stride", the "margin" to
      pad images by, and the "size" that it insists on or None.
    - `origins`: the module that each of the user's classes comes from.
    - `built`: the stages as modules, if they exist already.
    """

    def __init__(
        self,
        stages: Sequence[dict[str, Any]],
        mean: Sequence[float],
        std: Sequence[float],
        first_trained: int | None = None,
        network: dict[str, Any] | None = None,
        origins: dict[str, str] | None = None,
        built: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        self.names, self.network = [stage["name"] for stage in stages], network
        built = built or _build(stages, network, origins or {})
        self.stages = nn.ModuleList(built).requires_grad_(False)
        self.dim = built[-1].dim
        self.stride = network["stride"] if network else math.prod(stage.stride for stage in built)
        self.prefix = getattr(built[0], "prefix", 0)  # a transformer's class and register tokens
        self.config = {"stages": list(stages), "mean": list(mean), "std": list(std)}
        if network:
            self.config |= {"network": network, "origins": origins}
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32), persistent=False)
        self.std = nn.Buffer(torch.tensor(std, dtype=torch.float32), persistent=False)
        self.compute_dtype = torch.float32
        self.pretrained = nn.ModuleList()
        self._keep_pretrained(len(stages) if first_trained is None else first_trained)
        self.trunk_depth = self.first_trained

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The width and height of the only images that it takes, if it is such a network."""
        if not self.network or not self.network["size"]:
            return None
        width, height = self.network["size"]
        return width, height

    @property
    def is_convolutional(self) -> bool:
        """Whether one traced graph serves all image sizes. Transformers compute positions or windows for each."""
        if self.network is None:
            return not self.prefix
        names = [type(module).__name__ for module in self.stages.modules()]
        depends_on_size = any("Attention" in name or "Attn" in name or name.endswith("Same") for name in names)
        return not (self.fixed_size or depends_on_size)

    def sizing(self, pixels: int) -> Sizing:
        """The rule that resizes images to about `pixels` pixels, at sizes that this network can take."""
        if self.fixed_size:
            return Sizing(math.prod(self.fixed_size), self.stride, stretch=self.fixed_size)
        return Sizing(pixels, self.stride, shortest=MIN_CELLS * self.stride if self.network else 1)

    @property
    def first_trained(self) -> int:
        """The index of the first stage that has ever been set to train, or the number of stages if none has."""
        return len(self.stages) - len(self.pretrained)

    def _keep_pretrained(self, first: int) -> None:
        """Copy the stages from `first` on, unless their pretrained weights are kept already."""
        for stage in reversed(list(self.stages)[first : self.first_trained]):
            self.pretrained.insert(0, copy.deepcopy(stage).requires_grad_(False))
        self.config["first_trained"] = self.first_trained

    def train_from(self, layer: str) -> None:
        """Freeze what lies below `layer`. `all` trains the whole network, `none` no part, `auto` its last blocks."""
        if layer == "auto":
            self.trunk_depth = self._default_trunk_depth()
        elif layer in ("all", "none"):
            self.trunk_depth = 0 if layer == "all" else len(self.stages)
        else:
            self.trunk_depth = stages_in(layer, self.names, "backbone.train_from", also=["all", "none"])[0]
        self._keep_pretrained(self.trunk_depth)
        for index, stage in enumerate(self.stages):
            stage.requires_grad_(index >= self.trunk_depth)
        if self.network and layer != "none":
            is_uncut = self.config["stages"][0]["kind"] == "level"
            self._train_last_used(TRAINED_SHARE if is_uncut and layer == "auto" else 1)
            log.info("The backbone ends after %s, and is trained from %s", self.names[-1], self.names[self.trunk_depth])

    def _default_trunk_depth(self) -> int:
        """Where `train_from=auto` splits the network."""
        if self.pretrained:  # a trained model goes on with the layers that it was trained with
            return self.first_trained
        kinds = [stage["kind"] for stage in self.config["stages"]]
        blocks, sizes = [], []  # the stages that are more than a normalisation or a pooling; all stages' sizes
        for index, stage in enumerate(self.stages):
            sizes.append(sum(weight.numel() for weight in stage.parameters()))
            if kinds[index] != "value" and any(weight.ndim > 1 for weight in stage.parameters()):
                blocks.append(index)
        if self.network and blocks and sizes[blocks[-1]] > sum(sizes) / 2:  # no block, but a whole level
            return blocks[-1]
        count = TRAINED_BLOCKS.get(kinds[-1], OTHER_TRAINED_BLOCKS)
        return min(blocks[-count:], default=0)

    @torch.enable_grad()
    def _train_last_used(self, share: float) -> None:
        """Train only the last `share` of the top's weights that get a gradient. DDP fails on one that gets none."""
        weights = [weight for weight in self.stages.parameters() if weight.requires_grad]
        if not weights:
            return
        width, height = self.fixed_size or (MIN_CELLS * self.stride,) * 2
        descriptors = self(self.mean.new_zeros(1, height, width, 3)).descriptors
        gradients = torch.autograd.grad(descriptors.sum(), weights, allow_unused=True)
        used = [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None]
        self.stages.requires_grad_(False)
        wanted = share * sum(weight.numel() for weight in used)
        while used and wanted > 0:
            weight = used.pop()
            weight.requires_grad_(True)
            wanted -= weight.numel()

    def as_pretrained(self) -> "Backbone":
        """The backbone as it was before training. It shares its stages with this one, and so takes no memory."""
        # deepcopy takes what is in its memo for copied already, and puts that in the original's place.
        memo = {id(stage): stage for stage in [*self.stages, *self.pretrained]}
        for trained, pretrained in zip(self.stages[self.first_trained :], self.pretrained, strict=True):
            memo[id(trained)] = pretrained
        return copy.deepcopy(self, memo)

    def without_last_stage(self) -> "Backbone":
        """The same weights up to the last stage but one, if that has the same grid."""
        if len(self.stages) == 1 or self.stages[-1].stride != 1:
            return self
        shorter = copy.copy(self)
        shorter._modules = {"stages": self.stages[:-1], "pretrained": nn.ModuleList()}
        shorter.names, shorter.trunk_depth = self.names[:-1], len(self.stages) - 1
        shorter.config = self.config | {"stages": self.config["stages"][:-1], "first_trained": shorter.trunk_depth}
        shorter.dim = cast(int, self.stages[-2].dim)
        return shorter

    def trunk(self, pixels: Tensor) -> Tensor:
        """Run the frozen stages on uint8 pixels (B, H, W, 3), with no gradients.

        The result is a feature map (B, h, w, C) or tokens (B, prefix + N, C). An empty trunk returns the pixels.
        """
        if self.trunk_depth == 0:
            return pixels
        with torch.no_grad():
            return self._run(self.stages[: self.trunk_depth], self._normalise(pixels))

    def top(self, hidden: Tensor) -> Tensor:
        """Run the remaining stages on the trunk's output, and return the local descriptors (B, N, D), row by row."""
        if self.trunk_depth == 0:
            hidden = self._normalise(hidden)
        elif self.network:
            hidden = hidden.clone()  # a stage may work in place, and both tops may need it
        x = self._run(self.stages[self.trunk_depth :], hidden)
        # A transformer's class and register tokens are dropped: they describe no part of the image.
        if x.ndim == 3:
            return x[:, self.prefix :]
        if self.prefix:
            x = x[:, prefix_rows(self.prefix, x.shape[2]) :]
        return x.flatten(1, 2)

    def forward(self, pixels: Tensor) -> LocalFeatures:
        """The local features of uint8 pixels (B, H, W, 3)."""
        return self.locate(self.top(self.trunk(pixels)), pixels)

    def locate(self, descriptors: Tensor, pixels: Tensor) -> LocalFeatures:
        """Give the descriptors (B, N, D) of `pixels` (B, H, W, 3) their positions in the image."""
        rows, columns = (side // self.stride for side in pixels.shape[1:3])
        return LocalFeatures(descriptors, cell_centres(rows, columns, pixels.device, pixels.shape[0]))

    def _normalise(self, pixels: Tensor) -> Tensor:
        # Whole rows of mean and std vectorise; broadcasting three values at a time is five times slower.
        mean, std = (values.repeat(pixels.shape[2], 1) for values in (self.mean, self.std))
        x = (pixels - mean).div_(std)
        margin = self.network["margin"] if self.network else 0
        if margin:
            before, after = margin // 2, margin - margin // 2
            x = F.pad(x, (0, 0, before, after, before, after))
        return x

    def _run(self, stages: Iterable[nn.Module], x: Tensor) -> Tensor:
        """Maps come and go as (B, H, W, C). The stages see them as (B, C, H, W), channels last in memory."""
        if x.ndim == 4:
            x = x.to(self.compute_dtype).permute(0, 3, 1, 2)
        mixed = self.compute_dtype != torch.float32
        autocast = torch.autocast(x.device.type, self.compute_dtype if mixed else None, enabled=mixed)
        without_tf32 = true_float32() if x.is_cuda and not mixed else nullcontext()
        with autocast, without_tf32:
            for stage in stages:
                x = stage(x)
        return x.permute(0, 2, 3, 1) if x.ndim == 4 else x


def _build(stages: Sequence[dict[str, Any]], network: dict[str, Any] | None, origins: dict[str, str]) -> list[Any]:
    """The stages, with weights that wait to be loaded."""
    if network is None:
        return [STAGES[stage["kind"]](**stage["args"]) for stage in stages]
    module = timm_network(network["timm"]) if "timm" in network else rebuild(network["own"], origins)
    return layers_of(module, stages)
