"""A comparison as text, JSON and CSV."""

from collections.abc import Iterator, Mapping
from typing import Any

from tabulate import tabulate

from netvlad.evaluation.recall import RANKS, Outcome
from netvlad.evaluation.unknown import few_queries

Outcomes = Mapping[str, Outcome]


def protocol(outcomes: Outcomes) -> dict[str, Any]:
    first = next(iter(outcomes.values()))
    split = first.split
    return {
        "split": split.name,
        "database": len(split.database),
        "queries": len(split.queries),
        "radius": split.radius,
        "unit": split.database.unit,
        "image_pixels": first.pixels,
        "queries_with_no_match": int((split.positives == 0).sum()),
        "chance_recall": {str(rank): split.chance_recall(rank) for rank in RANKS},
        "one_view_a_panorama": split.database.panoramas is not None,
        "other_visits_only": split.database.other_visits_only,
        "caveats": [*split.caveats, *_doubts(outcomes)],
    }


def _doubts(outcomes: Outcomes) -> Iterator[str]:
    """What the figures themselves say against their meaning."""
    first = next(iter(outcomes.values()))
    split = first.split
    at_chance = [name for name, outcome in outcomes.items() if outcome.interval(1)[0] <= split.chance_recall(1)]
    if at_chance:
        advice = " Check that each position belongs to its image." if len(at_chance) == len(outcomes) else ""
        yield f"The R@1 of {', '.join(at_chance)} is no better than chance, within its interval.{advice}"
    if first.unknown_places:
        yield from few_queries(split)


def protocol_lines(outcomes: Outcomes) -> Iterator[str]:
    facts = protocol(outcomes)
    yield (
        f"Split {facts['split']}: {facts['queries']:,} queries against {facts['database']:,} database images. "
        f"A match is right within {facts['radius']:g} {facts['unit']}."
    )
    if facts["one_view_a_panorama"]:
        yield "Only the best view of each panorama is ranked."
    if facts["other_visits_only"]:
        yield "Database images of a query's own date are ignored."
    chance = ", ".join(f"R@{rank} {value:.1f}" for rank, value in facts["chance_recall"].items())
    yield f"{facts['queries_with_no_match']:,} queries have no possible match and count as misses. Chance: {chance}."
    yield "Recall is in percent, with its 95% interval. Size and time are an image's, seen at up to that many pixels."
    yield from facts["caveats"]
    for name, outcome in outcomes.items():
        if (unknown := outcome.unknown_places) and "+" not in name:
            gives = "gives {precision:.1f}% precision at {recall:.1f}% recall".format(**unknown)
            yield (
                f"With half of the map missing, {name}'s threshold for {unknown['asked_precision']:g}% precision "
                f"{gives if unknown['recall'] else 'accepts no right match. Calibrate it on more data'}."
            )


def table_rows(outcomes: Outcomes) -> list[list[str]]:
    rows = [["method", *(f"R@{rank}" for rank in RANKS), "dim", "size", "time", "pixels"]]
    for name, outcome in outcomes.items():
        recalls = ["{:.1f} ({:.0f}-{:.0f})".format(outcome.recall(rank), *outcome.interval(rank)) for rank in RANKS]
        size, time = f"{outcome.bytes_each / 1024:.1f} KB", f"{1000 * outcome.seconds_each:.1f} ms"
        rows.append([name, *recalls, f"{outcome.dim:,}", size, time, f"{outcome.pixels:,}"])
    return rows


def as_text(outcomes: Outcomes) -> str:
    rows = table_rows(outcomes)
    table = tabulate(rows, "firstrow", disable_numparse=True, colalign=["left"] + ["right"] * (len(rows[0]) - 1))
    return "\n".join([table, "", *protocol_lines(outcomes)])


def as_json(outcomes: Outcomes) -> dict[str, Any]:
    return {"protocol": protocol(outcomes), "methods": {name: found.summary() for name, found in outcomes.items()}}


def query_rows(outcomes: Outcomes) -> Iterator[list[object]]:
    """A row for each method and query. `first_right` is the rank of its first right answer, if it has one."""
    yield ["method", "query", "positives", "first_right", "best_match", "score", "distance"]
    for name, outcome in outcomes.items():
        split, right = outcome.split, outcome.right
        for row, query in enumerate(split.queries.paths):
            best = outcome.ranking.ids[row, 0]
            match = [split.database.paths[best], outcome.ranking.scores[row, 0], round(outcome.distances[row, 0], 2)]
            first_right = right[row].argmax() + 1 if right[row].any() else ""
            yield [name, query, split.positives[row], first_right, *(match if best >= 0 else [""] * 3)]
