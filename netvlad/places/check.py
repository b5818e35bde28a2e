"""Faults in a data set, found before time is spent on it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from netvlad.errors import InputError, listing
from netvlad.images.survey import digest, survey
from netvlad.places.checked import SPLITS
from netvlad.places.geography import earth_centred
from netvlad.places.grouping import within
from netvlad.places.places import Places, Split

FAR = 500_000  # metres from the middle of the data
PLAUSIBLE_LATITUDES = (-60, 80)  # beyond these lie no towns, so the number is more likely a longitude
HIGH_CHANCE = 50  # percent: the Recall@1 of a random order at which a split is called too easy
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
    contents, _ = survey(digest, [paths[row] for row in suspects])
    for index, content in contents.items():
        by_content[content].append(suspects[index])
    return [rows for rows in by_content.values() if len(rows) > 1]


def refuse_shared_images(splits: Sequence[Split], unopened: Sequence[str] = ()) -> None:
    """Raise `InputError` if the same file content is in two splits.

    `unopened` are training images, too many to read. Only those that seem to be a held-out file are compared.
    """
    paths, owners, held_out = [], [], []
    compared = set()
    for split in splits:
        paths += split.paths
        owners += [split.name] * len(split.paths)
        if split.name == "train":
            compared.update(split.paths)
        else:
            held_out += split.paths
    rest = [path for path in unopened if path not in compared]
    if rest:
        suspects = _likely_copies(rest, held_out)
        paths += suspects
        owners += ["train"] * len(suspects)
    shared = []
    for rows in duplicates(paths):
        if len({owners[row] for row in rows}) > 1:
            shared.append(" = ".join(f"{paths[row]} ({owners[row]})" for row in rows))
    if shared:
        raise InputError(
            f"The splits share {len(shared)} images, which would inflate recall. "
            f"Keep each in one split:{listing(shared)}"
        )


def _likely_copies(paths: Sequence[str], originals: Sequence[str]) -> list[str]:
    """The `paths` that are linked to one of `originals`, or have its name and length. No file is opened."""
    known: dict[int | str, set[int]] = defaultdict(set)  # the lengths of the originals, by inode and by name
    for path in originals:
        with suppress(OSError):
            status = Path(path).stat()
            known[status.st_ino].add(status.st_size)
            known[path.rpartition(os.sep)[2]].add(status.st_size)
    wanted, found = set(paths), []
    for folder in sorted({path.rpartition(os.sep)[0] for path in paths}):
        with suppress(OSError), os.scandir(folder or os.sep) as entries:  # a listing has the inodes, with no call each
            for entry in entries:
                with suppress(OSError):
                    inode = entry.stat().st_ino if entry.is_symlink() else entry.inode()
                    lengths = [*known.get(inode, ()), *known.get(entry.name, ())]
                    if lengths and entry.path in wanted and entry.stat().st_size in lengths:
                        found.append(entry.path)
    return sorted(found)


def position_warnings(places: Places) -> Iterator[str]:
    """Signs of wrong positions: no GPS fix, latitude and longitude swapped, or degrees taken for metres."""
    if places.labels is not None:
        return
    if places.geographic is not None:
        zero = ~places.geographic.any(1)
        if zero.any():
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
    distances, _ = cKDTree(spots).query(spots, 2)  # the nearest to each spot is itself
    return bool(np.median(distances[:, 1]) < DEGREE_STEP)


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
    database, queries, doubts = split.database, split.queries, []
    if database.labels is None:
        everything = Places(
            split.paths,
            np.concatenate([database.positions, queries.positions]),
            geographic=split.geographic,
            radius=split.radius,
            unit=database.unit,
        )
        doubts = list(position_warnings(everything))
    found = [*doubts, *easy_split_warnings(split), *copied_queries(split)]
    return replace(split, caveats=(*split.caveats, *found))


def split_warnings(split: Split) -> Iterator[str]:
    """Warn of queries that have no positive, and then of what makes the split too easy."""
    unit = split.database.unit
    unmatched = int((split.positives == 0).sum())
    if unmatched and split.queries.labels is not None:
        labels = listing(sorted({label or "(no label)" for label in split.queries.labels[split.positives == 0]}))
        yield f"{unmatched} {split.name} queries have no database image of their place. Check these labels:{labels}"
    elif unmatched:
        helpful = np.ceil(np.median(split.nearest()[split.positives == 0]))
        yield (
            f"{unmatched} {split.name} queries have no database image within {split.radius:g} {unit}. "
            f"A radius of {helpful:,.0f} {unit} would give one to half of them."
        )
    yield from easy_split_warnings(split)


def easy_split_warnings(split: Split) -> Iterator[str]:
    """Warn if chance alone scores high, or if some queries' only positives are from their own visit."""
    chance = split.chance_recall(1)
    if chance >= HIGH_CHANCE:
        advice = "Lower data.radius or data.tolerance, or add" if split.database.labels is None else "Add"
        yield (
            f"A random {split.name} database image is a right answer {chance:.0f}% of the time, so recall says little. "
            f"{advice} places."
        )
    if split.queries.visits is not None:
        queries, database, _ = split.pairs(split.radius)
        revisited = np.unique(queries[~split.same_visit(queries, database)])
        same = int((split.positives > 0).sum()) - len(revisited)
        if same:
            yield (
                f"{same} {split.name} queries have positives from the same visit only. "
                "Those are easy to find and teach little: add photos from another day."
            )


def overlap_warnings(places: Places) -> Iterator[str]:
    """Warn of two splits that show the same ground."""
    for first, second in combinations(places.split_names, 2):
        one, other = (places[np.asarray(places.splits) == name] for name in (first, second))
        close = int(within(one.positions, other.positions, places.radius).sum())
        if close:
            where = f"lie {places.rule} of" if places.labels is None else "show places of"
            yield f"The splits overlap: {close} {second} images {where} {first}."


def quick_warnings(places: Places, searched: Sequence[str] = SPLITS) -> list[str]:
    """All warnings that need no image opened. Roles are checked only in the splits that are `searched`."""
    by_split: list[str] = []
    for name in places.split_names:
        if name in searched:
            by_split += split_warnings(places.split(name))
    return [*position_warnings(places), *by_split, *overlap_warnings(places)]
