"""Several methods on one split, with each image's features extracted once for all that share them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from netvlad import launcher
from netvlad.evaluation.baselines import Baselines
from netvlad.evaluation.measure import SplitStorage, encode_split, evaluation_needs, search_and_score
from netvlad.evaluation.recall import Outcome
from netvlad.evaluation.searching import EncodedSplit, Searches
from netvlad.evaluation.unknown import check_known
from netvlad.features.backbone import Backbone
from netvlad.features.options import BackboneOptions
from netvlad.features.sift import Sift
from netvlad.fitting import sizing_for
from netvlad.images.sizing import Size, Sizing
from netvlad.model import Model, place_features
from netvlad.places.places import Split
from netvlad.resources import Needs

BASELINES = ("vlad", "bow", "sift-vlad", "sift-bow")
MIN_VLAD_DIM, MAX_VLAD_DIM = 1024, 8192  # between these, a VLAD baseline is as large as the model


class Comparison:
    """The model, if any, and the baselines, whose vocabularies and whitening come from the split's database.

    `vlad` and `bow` run on the model's backbone with its pretrained weights, or else on `backbone`.
    Descriptors wait in the folder `scratch`, and vanish. With `resumable` they stay there with the baselines'
    vocabularies, a later run takes what it can use, and joined processes share the images out.
    """

    def __init__(
        self,
        model: Model | None,
        baselines: Sequence[str],
        *,
        backbone: BackboneOptions,
        device: torch.device,
        scratch: Path,
        resumable: bool = False,
        precision: str = "auto",
        seed: int = 0,
    ) -> None:
        self.scratch, self.resumable, self.pixels = scratch, resumable, backbone.pixels
        wanted = [name for name in dict.fromkeys(baselines) if not model or name != model.method]
        on_sift = [name for name in wanted if name.startswith("sift")]
        on_backbone = [name for name in wanted if name not in on_sift]
        dim = min(max(model.dim, MIN_VLAD_DIM), MAX_VLAD_DIM) if model and not model.is_sparse else MAX_VLAD_DIM
        baselines_on = partial(Baselines, device=device, dim=dim, seed=seed)
        self.lone_model, self.groups = model, []
        if on_backbone and model and isinstance(model.features, Backbone):
            self.lone_model = None
            self.groups.append(baselines_on(model.features, on_backbone, model=model))
        elif on_backbone:
            features = backbone.create()
            place_features(features, device, precision)
            self.groups.append(baselines_on(features, on_backbone))
        if on_sift:
            self.groups.append(baselines_on(Sift(), on_sift))

    def needs(self, split: Split, sizes: Sequence[Size]) -> Needs:
        """`sizes` are those of the split's images, or of a sample of them."""
        needs = evaluation_needs(self.lone_model, split) if self.lone_model else Needs()
        for group in self.groups:
            later = group.needs(split, self._sizing(group, sizes))
            needs = needs.before(later) if self.resumable else needs | later
        return needs

    def run(self, split: Split, sizes: Sequence[Size], searches: Searches | None = None) -> dict[str, Outcome]:
        """Each method's outcome, and after the first one its `searches`. `sizes` are those of `split.paths`.

        Of joined processes, the first searches and has the outcomes. The others return none.
        """
        if not self.resumable and launcher.is_joined():
            raise ValueError("Processes can share only a resumable comparison.")
        storage, outcomes = SplitStorage(split, self.scratch, self.resumable), dict[str, Outcome]()

        def score(methods: dict[str, tuple[Model, EncodedSplit]]) -> None:
            for name, (model, encoded) in methods.items() if launcher.is_first() else []:
                is_first_method = not outcomes
                outcomes[name] = plain = search_and_score(model, split, encoded.descriptors)
                if encoded.records is not None:
                    plain.unknown_places = check_known(model, encoded)
                if searches and is_first_method:
                    for ending, outcome in searches.outcomes(model, plain, encoded).items():
                        outcomes[name + ending] = outcome

        if model := self.lone_model:
            with encode_split(model, storage) as encoded:
                score({model.method: (model, encoded)})
        for group in self.groups:
            sizing = self._sizing(group, sizes[: len(split.database)])  # other queries must not change it
            with ExitStack() as open_stores:
                score(group.encode(storage, sizing, open_stores))
        return outcomes

    def _sizing(self, group: Baselines, sizes: Sequence[Size]) -> Sizing:
        if group.model:
            return group.model.sizing
        return sizing_for(group.features, sizes, self.pixels if isinstance(group.features, Backbone) else None)
