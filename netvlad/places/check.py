"""Faults in a data set, found before time is spent on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from netvlad.errors import InputError, listing
from netvlad.files import write_figure
from netvlad.images.survey import digest, survey
from netvlad.places.geography import earth_centred
from netvlad.places.places import Places, Split

FAR = 500_000  # metres from the middle of the data
PLAUSIBLE_LATITUDES = (-60, 80)
HIGH_CHANCE = 50  # percent
DEGREE_STEP = 0.01  # photos this close are a kilometre apart if the numbers are degrees


def duplicates(paths: Sequence[str]) -> list[list[int]]:
    """Groups of rows whose files are the same. Only files of equal length are read."""
    by_length = defaultdict(list)
    for row, path in enumerate(paths):
        try:
            by_length[Path(path).stat().st_size].append(row)
        except OSError:
            continue  # the image check names it
    suspects = [row for rows in by_length.values() if len(rows) > 1 for row in rows]
    by_content = defaultdict(list)
    for index, content in survey(digest, [paths[row] for row in suspects])[0].items():
        by_content[content].append(suspects[index])
    return [rows for rows in by_content.values() if len(rows) > 1]


def refuse_shared_images(splits: Sequence[Split]) -> None:
    paths = [path for split in splits for path in split.paths]
    owners = [split.name for split in splits for _ in split.paths]
    shared = [
        " = ".join(f"{paths[row]} ({owners[row]})" for row in rows)
        for rows in duplicates(paths)
        if len({owners[row] for row in rows}) > 1
    ]
    if shared:
        raise InputError(
            f"The splits share {len(shared)} images, which would inflate recall. "
            f"Keep each in one split:{listing(shared)}"
        )


def position_warnings(places: Places) -> Iterator[str]:
    if places.geographic is not None:
        if (zero := ~places.geographic.any(1)).any():
            yield f"{zero.sum()} images lie at (0, 0), as with no GPS fix:{listing(places.paths[zero].tolist())}"
        middle = np.median(places.positions, axis=0)
        far = np.linalg.norm(places.positions - middle, axis=1) > FAR
        swapped = far & (np.linalg.norm(earth_centred(places.geographic[:, ::-1]) - middle, axis=1) < FAR)
        if swapped.any():
            rows = listing(places.paths[swapped].tolist())
            yield f"{swapped.sum()} images likely have latitude and longitude swapped:{rows}"
        latitude = np.median(places.geographic[:, 0])
        if not PLAUSIBLE_LATITUDES[0] < latitude < PLAUSIBLE_LATITUDES[1]:
            yield f"The images lie near a pole (latitude {latitude:.0f}). Are latitude and longitude swapped?"
    elif places.unit == "m":
        zero = ~places.positions[:, :2].any(1)
        if zero.any() and np.median(np.abs(places.positions[:, 1])) > FAR:
            yield f"{zero.sum()} images lie at (0, 0), far from the rest:{listing(places.paths[zero].tolist())}"
        if _look_like_degrees(places):
            yield "x and y look like degrees, and are read as metres. If they are, name them longitude and latitude."
        elif np.ptp(places.positions, axis=0).max() <= places.radius:
            yield "All images lie within the radius of each other. Are x and y in metres? Lower data.radius."


def _look_like_degrees(places: Places) -> bool:
    spots = np.unique(places.positions[:: len(places) // 10_000 + 1, :2], axis=0)
    if len(spots) < 2 or np.abs(spots).max() > 180:
        return False
    return bool(np.median(cKDTree(spots).query(spots, 2)[0][:, 1]) < DEGREE_STEP)


def copied_queries(split: Split) -> list[str]:
    """A note if any query is the very file of a database image."""
    first_query = len(split.database)
    groups = [rows for rows in duplicates(split.paths) if rows[0] < first_query]
    copies = sum(row >= first_query for rows in groups for row in rows)
    if not copies:
        return []
    share = f"{copies} of the {len(split.queries)} {split.name} queries"
    return [f"{share} are copies of database images, which any method finds."]


def with_caveats(split: Split) -> Split:
    """The split, with all that would make a result on it mean less than it seems to."""
    everything = Places(
        np.array(split.paths, object),
        np.concatenate([split.database.positions, split.queries.positions]),
        geographic=None
        if split.database.geographic is None
        else np.concatenate([split.database.geographic, split.queries.geographic]),
        radius=split.radius,
        unit=split.database.unit,
    )
    found = [*position_warnings(everything), *easy_split_warnings(split), *copied_queries(split)]
    return replace(split, caveats=(*split.caveats, *found))


def split_warnings(split: Split) -> Iterator[str]:
    unit = split.database.unit
    if lonely := int((split.positives == 0).sum()):
        helpful = np.ceil(np.median(split.nearest()[split.positives == 0]))
        yield (
            f"{lonely} {split.name} queries have no database image within {split.radius:g} {unit}. "
            f"A radius of {helpful:,.0f} {unit} would give one to half of them."
        )
    yield from easy_split_warnings(split)


def easy_split_warnings(split: Split) -> Iterator[str]:
    if (chance := split.chance_recall(1)) >= HIGH_CHANCE:
        yield (
            f"A random {split.name} database image is a right answer {chance:.0f}% of the time, so recall says little. "
            "Lower data.radius or data.tolerance, or add places."
        )
    if split.queries.visits is not None:
        queries, database, _ = split.pairs(split.radius)
        revisited = np.unique(queries[~split.same_visit(queries, database)])
        if same := int((split.positives > 0).sum()) - len(revisited):
            yield (
                f"{same} {split.name} queries have positives from the same visit only. "
                "Those are easy to find and teach little: add photos from another day."
            )


def overlap_warnings(places: Places) -> Iterator[str]:
    for first, second in combinations(places.split_names, 2):
        one, other = (places[np.asarray(places.splits) == name] for name in (first, second))
        gaps = one.tree.query(other.positions, distance_upper_bound=places.radius + 1, workers=-1)[0]
        if close := int((gaps <= places.radius).sum()):
            yield f"The splits overlap: {close} {second} images lie within {places.radius:g} {places.unit} of {first}."


def quick_warnings(places: Places) -> list[str]:
    """What positions and times alone reveal."""
    by_split = [warning for name in places.split_names for warning in split_warnings(places.split(name))]
    return [*position_warnings(places), *by_split, *overlap_warnings(places)]


def plot_splits(places: Places, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 7), layout="constrained")
    axes = figure.subplots()
    labels = np.full(len(places), "all") if places.splits is None else places.splits
    is_query = np.zeros(len(places), bool) if places.is_query is None else places.is_query
    for name, colour in {"all": "C0", "train": "C0", "val": "C1", "test": "C2", "": "lightgrey"}.items():
        for role, rows, style in (("database", ~is_query, "o"), ("queries", is_query, "+")):
            if len(points := places.plane[rows & (labels == name)]):
                axes.plot(*points.T, style, color=colour, markersize=4, alpha=0.5, label=f"{name or 'unused'} {role}")
    axes.set(aspect="equal", adjustable="datalim", xlabel=f"east ({places.unit})", ylabel=f"north ({places.unit})")
    figure.legend(loc="outside upper center", ncols=4)
    write_figure(path, figure, dpi=120)
