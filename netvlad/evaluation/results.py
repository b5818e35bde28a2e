"""A comparison as text, JSON and CSV."""

from collections.abc import Iterator, Mapping
from typing import Any

from tabulate import tabulate

from netvlad.evaluation.recall import RANKS, Difference, Outcome
from netvlad.evaluation.unknown import few_queries

Outcomes = Mapping[str, Outcome]

FAR_ABOVE_CHANCE = 25  # points of R@1, which mixed-up positions would hardly give


class Results(dict[str, Outcome]):
    """Each method's `Outcome` on one split, by the name of its row. It prints as the table."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # or a notebook would show it as a dict

    def difference(self, method: str, other: str, rank: int | None = 1) -> Difference:
        """The Recall@`rank` of `method` minus that of `other`, or with None the mAP, and its paired interval."""
        return self[method].minus(self[other], rank)

    def metrics(self) -> dict[str, Any]:
        """What metrics.json holds."""
        return as_json(self)


class Summary(dict[str, Results]):
    """The `Results` on each of several data sets. It prints as their tables, and then one of them all."""

    def __repr__(self) -> str:
        tables = [f"{name}\n{'=' * len(name)}\n{results!r}" for name, results in self.items()]
        return "\n\n".join([*tables, f"Summary\n=======\n{_tabulated(self.table_rows())}"])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def table_rows(self) -> list[list[str]]:
        """A row a method, with its R@1 on each data set, and its mAP where there is one."""
        columns = [
            (name, title, rank)
            for name, results in self.items()
            for title, rank in _figures(results).items()
            if rank in (1, None)
        ]
        rows = [["method", *(f"{name} {title}" for name, title, _ in columns)]]
        for method in next(iter(self.values())):
            rows.append([method, *(_with_interval(self[name][method], rank) for name, _, rank in columns)])
        return rows

    def rows(self) -> Iterator[list[object]]:
        """For summary.csv: a row for each method, data set and figure."""
        yield ["method", "data", "split", "figure", "value", "low", "high"]
        for name, results in self.items():
            for method, outcome in results.items():
                for title, rank in _figures(results).items():
                    yield [method, name, outcome.split.name, title, outcome.mean(rank), *outcome.interval(rank)]


def _figures(outcomes: Outcomes) -> dict[str, int | None]:
    """The table's columns, each with its rank. The mAP has none."""
    figures: dict[str, int | None] = {f"R@{rank}": rank for rank in RANKS}
    if all(outcome.map is not None for outcome in outcomes.values()):
        figures["mAP"] = None
    return figures


def protocol(outcomes: Outcomes) -> dict[str, Any]:
    """The rules that the figures hold under."""
    first = next(iter(outcomes.values()))
    split = first.split
    return {
        "split": split.name,
        "database": len(split.database),
        "queries": len(split.queries),
        "radius": split.radius if split.database.labels is None else None,
        "unit": split.database.unit,
        "image_pixels": first.pixels,
        "queries_with_no_match": int((split.positives == 0).sum()),
        "chance_recall": {str(rank): split.chance_recall(rank) for rank in RANKS},
        "one_view_a_panorama": split.database.panoramas is not None,
        "other_visits_only": split.database.other_visits_only,
        "resampled_blocks": int(first.stretches.max()) + 1,
        "caveats": list(dict.fromkeys([*split.caveats, *_doubts(outcomes)])),
    }


def _doubts(outcomes: Outcomes) -> Iterator[str]:
    """What the figures themselves say against their meaning."""
    split = next(iter(outcomes.values())).split
    chance = split.chance_recall(1)
    unsure = [name for name, outcome in outcomes.items() if outcome.interval(1)[0] <= chance]
    if far_above := [name for name in unsure if outcomes[name].recall(1) > chance + FAR_ABOVE_CHANCE]:
        yield f"The split is too small to tell the R@1 of {', '.join(far_above)} from chance."
    if at_chance := [name for name in unsure if name not in far_above]:
        truth = "position" if split.database.labels is None else "label"
        advice = f" Check that each {truth} belongs to its image." if len(at_chance) == len(outcomes) else ""
        yield f"The R@1 of {', '.join(at_chance)} is no better than chance, within its interval.{advice}"
    if any(outcome.unknown_places for outcome in outcomes.values()):
        yield from few_queries(split)


def protocol_lines(outcomes: Outcomes) -> Iterator[str]:
    """The rules in words, without the caveats."""
    facts, database = protocol(outcomes), next(iter(outcomes.values())).split.database
    yield (
        f"Split {facts['split']}: {facts['queries']:,} queries against {facts['database']:,} database images. "
        f"A match is right {database.rule}."
    )
    if facts["one_view_a_panorama"]:
        yield "Only the best view of each panorama is ranked."
    if facts["other_visits_only"]:
        yield "Database images of a query's own date are ignored."
    chance = ", ".join(f"R@{rank} {value:.1f}" for rank, value in facts["chance_recall"].items())
    yield f"{facts['queries_with_no_match']:,} queries have no possible match and count as misses. Chance: {chance}."
    blocks = "stretches of road" if database.labels is None else "places"
    yield f"Figures are in percent, with 95% intervals from resampling {facts['resampled_blocks']:,} {blocks}."
    yield "Size and time are an image's, seen at up to that many pixels."
    for name, outcome in outcomes.items():
        if unknown := outcome.unknown_places:
            figures = "{precision:.1f}% precision at {recall:.1f}% recall".format(**unknown)
            gives = f"have {figures}" if unknown["recall"] else "include no right one"
            asked = f"{unknown['asked_precision']:g}%"
            yield f"With half of the map missing, {name}'s known matches {gives}; {asked} precision is asked for."


def table_rows(outcomes: Outcomes) -> list[list[str]]:
    """A header, and a row a method. A file of descriptors says nothing of time or pixels."""
    figures = _figures(outcomes)
    rows = [["method", *figures, "dim", "size", "time", "pixels"]]
    for name, outcome in outcomes.items():
        cells = [_with_interval(outcome, rank) for rank in figures.values()]
        cost = [f"{1000 * outcome.seconds_each:.1f} ms", f"{outcome.pixels:,}"] if outcome.pixels else ["-", "-"]
        rows.append([name, *cells, f"{outcome.dim:,}", f"{outcome.bytes_each / 1024:.1f} KB", *cost])
    return rows


def _with_interval(outcome: Outcome, rank: int | None) -> str:
    return "{:.1f} ({:.0f}-{:.0f})".format(outcome.mean(rank), *outcome.interval(rank))


def difference_rows(outcomes: Outcomes) -> list[list[str]]:
    """A header, and each later method minus the first. A star marks an interval that leaves out zero."""
    first, *others = outcomes
    figures = {title: rank for title, rank in _figures(outcomes).items() if rank in (1, 5, None)}
    rows = [[f"minus {first}", *figures]]
    for name in others:
        gaps = [outcomes[name].minus(outcomes[first], rank) for rank in figures.values()]
        cells = ["{:+.1f} ({:+.1f} to {:+.1f})".format(*gap) + (" *" if gap.is_clear else "  ") for gap in gaps]
        rows.append([name, *cells])
    return rows


PAIRED = "Differences are paired, query by query. A star marks one whose 95% interval leaves out zero."


def _tabulated(rows: list[list[str]]) -> str:
    aligned = ["left"] + ["right"] * (len(rows[0]) - 1)
    # The spaces that stand in for a star must outlast tabulate's stripping.
    padded = [[cell.replace("  ", "\0\0") for cell in row] for row in rows]
    return tabulate(padded, "firstrow", disable_numparse=True, colalign=aligned).replace("\0", " ")


def as_text(outcomes: Outcomes) -> str:
    parts = [_tabulated(table_rows(outcomes)), ""]
    if len(outcomes) > 1:
        parts += [_tabulated(difference_rows(outcomes)), "", PAIRED]
    return "\n".join([*parts, *protocol_lines(outcomes), *protocol(outcomes)["caveats"]])


def as_json(outcomes: Outcomes) -> dict[str, Any]:
    first, *others = outcomes
    methods = {name: outcome.summary() for name, outcome in outcomes.items()}
    for name in others:
        gaps = {str(rank): outcomes[name].minus(outcomes[first], rank) for rank in RANKS}
        methods[name]["difference"] = {
            "from": first,
            "recall": {rank: gap.points for rank, gap in gaps.items()},
            "interval": {rank: gap[1:] for rank, gap in gaps.items()},
        }
        if "mAP" in _figures(outcomes):
            gap = outcomes[name].minus(outcomes[first], None)
            methods[name]["difference"] |= {"map": gap.points, "map_interval": gap[1:]}
    return {"protocol": protocol(outcomes), "methods": methods}


def query_rows(outcomes: Outcomes) -> Iterator[list[object]]:
    """A row for each method and query. `first_right` is the rank of its first right answer, if it has one."""
    header: list[object] = ["method", "query", "positives", "first_right", "best_match", "score", "distance"]
    has_map = "mAP" in _figures(outcomes)
    yield [*header, "average_precision"] if has_map else header
    for name, outcome in outcomes.items():
        split, right = outcome.split, outcome.right
        precisions = outcome.per_query(None) if has_map else None
        for row, query in enumerate(split.queries.paths):
            best = outcome.ranking.ids[row, 0]
            distance = round(outcome.distances[row, 0], 2) if split.database.labels is None else ""
            match = [split.database.paths[best], outcome.ranking.scores[row, 0], distance]
            first_right = right[row].argmax() + 1 if right[row].any() else ""
            cells = [name, query, split.positives[row], first_right, *(match if best >= 0 else [""] * 3)]
            yield cells if precisions is None else [*cells, round(100 * precisions[row], 2)]
