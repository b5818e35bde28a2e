"""Which images a model can fairly be scored on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from netvlad.errors import InputError
from netvlad.images.survey import DIGEST, digest, survey
from netvlad.model import Model
from netvlad.places.places import Places, Split
from netvlad.places.preparing import held_out
from netvlad.places.splitting import with_roles, with_splits


def choose_split(
    places: Places | Split, name: str | None, models: Mapping[str, Model], preferred: Sequence[str] = ("test", "val")
) -> Split:
    """The split `name`, or else the first `preferred` one. It has a caveat for each model that trained on part of it.

    Data with none of those is used whole, unless a model was trained on it: then only its automatic split is fair.
    """
    if isinstance(places, Split):
        split = places
    elif name == "all" or name in places.split_names:
        split = with_roles(places).split(name)
    elif name:
        split = with_splits(places).split(name)
    else:
        split = held_out(places, *preferred)
    seen = _trained_on(split, models)
    if seen and not name and isinstance(places, Places) and preferred[0] not in places.split_names:
        with suppress(InputError):
            unseen = with_splits(places).split(preferred[0])
            if not _trained_on(unseen, models):
                return unseen
    caveats = []
    for model, count in seen.items():
        subject = "The model" if len(models) == 1 else model
        caveats.append(f"{subject} was trained on {count:,} of these images, so its recall is too high.")
    return replace(split, caveats=(*caveats, *split.caveats))


def _trained_on(split: Split, models: Mapping[str, Model]) -> dict[str, int]:
    """How many of the split's images each model was trained on, for the models that saw any."""
    if not any(len(model.notes.trained_on) for model in models.values()):
        return {}
    contents = np.array(list(survey(digest, split.paths)[0].values()), DIGEST)
    counts = {name: int(np.isin(contents, model.notes.trained_on).sum()) for name, model in models.items()}
    return {name: count for name, count in counts.items() if count}
