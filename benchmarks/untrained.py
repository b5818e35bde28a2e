"""What users get with no model: `untrained.py [PART...]`, where a part is a set's name, `growing` or `pairs`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SCRATCH, data, show
from sets import REPORTING, TUNING

import netvlad
from netvlad.fitting import fit_for
from netvlad.images.find import images_in
from netvlad.retrieval.own_model import fit_own_model
from netvlad.retrieval.pairs import select_pairs

SETS = TUNING | REPORTING
COLUMNS = ["R@1", "R@5", "R@1, rerank=20", "R@5, rerank=20"]


def recalls(split, first=None):
    """Of a map of the split's database that was begun with its `first` images, or with all."""
    database, figures = list(split.database.paths), []
    folder = Path(tempfile.mkdtemp(dir=SCRATCH), "map")
    for images in [database[:first], database] if first else [database]:
        fit_own_model(folder, images, "auto")
        stored = netvlad.Map(folder)
        stored.add(images, [str(row) for row in range(len(images))])
    for rerank in (0, 20):
        ranked = np.full((len(split.queries), 5), -1)
        for row, matches in enumerate(stored.search(list(split.queries.paths), 5, rerank=rerank)):
            ranked[row, : len(matches)] = [int(match.name) for match in matches]
        right = split.distances(ranked) <= split.radius
        figures += [100 * right[:, :rank].any(1).mean() for rank in (1, 5)]
    return figures


def growing():
    split = SETS["london val"]()
    show(["london val, begun with", *COLUMNS], [[first, *recalls(split, first)] for first in (21, 190)])


def pairs():
    images = [path for name in ("sceaux_castle", "sacre_coeur") for path in images_in(data(name))]
    buildings = np.array(["sceaux_castle" in path for path in images])
    model, rows = fit_for("pairs", images), []
    for k, verify in ((4, False), (8, False), (20, False), (20, True)):
        found = select_pairs(model, images, k, verify)
        first, second = buildings[found.rows.T]
        rows.append([k, verify, len(found.rows), int((first != second).sum()), found.components])
    show(["k", "verified", "pairs", "of different buildings", "components"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["london val", "london", "night", "corridor", "landmarks", "growing", "pairs"]:
        if part in SETS:
            show(["set", *COLUMNS], [[part, *recalls(SETS[part]())]])
        else:
            {"growing": growing, "pairs": pairs}[part]()
