"""The data of a run: what it trains, validates and tests on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from netvlad.errors import InputError
from netvlad.places.check import position_warnings, quick_warnings, refuse_shared_images
from netvlad.places.checked import SPLITS
from netvlad.places.holding_out import with_held_out, without_overlap
from netvlad.places.place_set import PlaceSet, as_split, grouped, joined, sample_rows
from netvlad.places.places import Places, Split
from netvlad.places.preparing import held_out
from netvlad.places.readers import read_also, read_places
from netvlad.places.splitting import with_roles, with_splits
from netvlad.training.building import Objects
from netvlad.training.settings import TrainingSettings
from netvlad.whitening import MAX_SAMPLES


class Splits(NamedTuple):
    """The training, validation and test data of a run.

    With `recipe=places`, steps take their images from `by_place`. `train` is then a sample of it, for k-means and
    whitening.
    """

    recorded: Places  # the data as it was split, for split.csv
    train: Split
    val: Split
    test: Split | None
    by_place: PlaceSet | None
    also: Mapping[str, Places]  # the data that was mixed in, as it was split

    @property
    def named(self) -> list[Split]:
        """Train, validation and, where there is one, test."""
        return [split for split in (self.train, self.val, self.test) if split is not None]

    def refuse_leaks(self) -> None:
        """Raise if any image is in two splits."""
        refuse_shared_images(self.named, [] if self.by_place is None else self.by_place.paths.tolist())

    def warnings(self) -> list[str]:
        """What is odd about the data, as far as that shows with no image opened."""
        searched = SPLITS if self.by_place is None else ("val", "test")
        warnings = [*self.recorded.caveats, *quick_warnings(self.recorded, searched)]
        for name, other in self.also.items():
            warnings += [f"{name}: {warning}" for warning in position_warnings(other)]
        return warnings


def read_splits(settings: TrainingSettings, objects: Objects) -> Splits:
    """Read and split a run's data. Validation and test come from `val_data` and `test_data`, or else from `data`.

    They never come from `also`, the data that is mixed in for training.
    """

    def read(name: str) -> Places | None:
        given, options = getattr(objects, name), getattr(settings, name)
        return read_places(options) if given is None and options else given

    if (settings.also or objects.also) and settings.recipe.batches != "places":
        raise InputError("Several data sets can be mixed only by place. Add recipe=places, or join them in one table.")
    also = {f"also.{name}": other for name, other in (read_also(settings.also) | objects.also).items()}
    places, val_data, test_data = read("data"), read("val_data"), read("test_data")
    assert places is not None
    by_place = None
    if settings.recipe.batches == "places":
        places = with_held_out(places, needs_validation=val_data is None)
        if also:
            also = without_overlap({"data": places, **also})
            places = also.pop("data")
        by_place, train = _by_place({"data": places, **also}, settings.recipe.negative_radius)
    else:
        places = with_splits(places) if val_data is None else with_roles(places)
        train = places.split("all" if places.splits is None else "train")
    val = places.split("val") if val_data is None else held_out(val_data, "val", "test")
    test = places.split("test") if "test" in places.split_names else None
    if test_data is not None:
        test = replace(held_out(test_data, "test", "val"), name="test")
    splits = Splits(places, replace(train, name="train"), replace(val, name="val"), test, by_place, also)
    splits.named[-1].check_matchable()
    return splits


def _by_place(sources: Mapping[str, Places], negative_radius: float | None) -> tuple[PlaceSet, Split]:
    """The training images of all the sources, and a sample of them."""
    groups = []
    for name, places in sources.items():
        if "train" not in places.split_names:
            raise InputError(f"{name} has no training images outside what is held out. Give other data.")
        assert places.splits is not None
        groups.append(grouped(places[places.splits == "train"], name))
    by_place = joined(groups, negative_radius)
    rows = sample_rows(by_place.places, MAX_SAMPLES)
    if len(groups) == 1:
        images, _ = groups[0]
        sample = images[rows]
    else:  # the positions of two sources cannot be compared
        sample = Places(by_place.paths[rows], labels=by_place.places[rows])
    return by_place, as_split(sample, by_place.places[rows])
