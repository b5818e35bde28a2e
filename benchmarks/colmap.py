"""Bag-of-words search beside COLMAP's vocabulary tree: `colmap.py [covers] [query] [pairs]`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pycolmap
import torch
from common import SCRATCH, command, data, show, side_by_side, timed

from netvlad import fitting
from netvlad.features.sift import SIFT_PIXELS, Sift
from netvlad.images.find import images_in
from netvlad.images.sizing import Sizing
from netvlad.retrieval.inverted import InvertedFile

WORDS = 8192
pycolmap.logging.minloglevel = 3


def colmap_descriptors(array):
    return pycolmap.FeatureDescriptorsFloat(pycolmap.FeatureExtractorType.SIFT, array)


def colmap_vocabulary(descriptors, iterations=10):
    index = pycolmap.VisualIndex.create(128, 64)
    options = pycolmap.VisualIndex.BuildOptions(num_visual_words=WORDS, num_iterations=iterations, num_rounds=1)
    index.build(options, colmap_descriptors(descriptors))
    return index


def covers():
    root, database_path, tree = data("dvd_covers"), SCRATCH / "covers.db", SCRATCH / "tree.bin"
    features, _ = timed(pycolmap.extract_features, database_path, root)
    with pycolmap.Database.open(database_path) as database:
        names = {image.image_id: Path(image.name) for image in database.read_all_images()}
        references = [number for number, name in names.items() if name.parent.name == "reference"]
        descriptors = np.concatenate([database.read_descriptors(number).to_float().data for number in references])
        vocabulary, _ = timed(lambda: colmap_vocabulary(descriptors).write(tree))
        options = pycolmap.VocabTreePairingOptions(vocab_tree_path=tree, num_images=len(names))
        queries = list(names.keys() - references)
        search, pairs = timed(lambda: pycolmap.VocabTreePairGenerator(options, database, queries).all_pairs())
    # COLMAP indexes the queries too, so its answer is the first reference in each list.
    best = {query: match for query, match in reversed(pairs) if match in references}
    right = sum(names[query].name == names[match].name for query, match in best.items())
    rows = [["COLMAP", right, features + vocabulary + search, f"{features:.0f} + {vocabulary:.0f} + {search:.0f}", 1]]
    steps = [
        command("fit", "sift-bow", root / "reference", "-o", SCRATCH / "covers").seconds,
        command("index", SCRATCH / "covers", root / "reference", "-o", SCRATCH / "map").seconds,
    ]
    for flags in ([], ["--verify"]):
        ran = command("search", SCRATCH / "map", root / "e63", "--json", *flags)
        right = sum(line["matches"][0]["name"] == line["query"] for line in map(json.loads, ran.output.splitlines()))
        total, parts = sum(steps) + ran.seconds, " + ".join(f"{part:.1f}" for part in [*steps, ran.seconds])
        rows.append([" ".join(["sift-bow", *flags]), right, total, parts, rows[0][2] / total])
    show(["dvd_covers", "R@1", "seconds", "steps", "ratio"], rows)


def query(images=10_000, each=500):
    """Both get the same real RootSIFT features. Each image is a random part of one of 1,000 photos'."""
    cpu, sift, sizing = torch.device("cpu"), Sift(), Sizing(SIFT_PIXELS, enlarge=False)
    photos = fitting.extract(sift, sizing, images_in(data("london/images/train/database"))[:1000], cpu)
    queries = fitting.extract(sift, sizing, images_in(data("london/images/train/queries"))[:500:10], cpu)
    parts = [(x, torch.randperm(len(x))[:each]) for x, _ in photos * (images // len(photos))]
    model = fitting.fit_on_features("bow", sift, sizing, photos, cpu, WORDS)
    ours = InvertedFile(model.dim)
    ours.add([model.aggregation.bag(x[rows]) for x, rows in parts])
    theirs = colmap_vocabulary(512 * fitting.draw_descriptors(photos, 100_000).numpy(), iterations=4)
    for number, (x, rows) in enumerate(parts):
        keypoints = pycolmap.keypoints_from_matrix(np.ones((len(rows), 4), np.float32))
        theirs.add(
            pycolmap.VisualIndex.IndexOptions(num_checks=8),
            number,
            keypoints,
            colmap_descriptors(512 * x[rows].numpy()),
        )
    theirs.prepare()
    options = pycolmap.VisualIndex.QueryOptions(max_num_images=20)
    peer, one_by_one, together = side_by_side(
        lambda: [theirs.query(options, colmap_descriptors(512 * x.numpy()), []) for x, _ in queries],
        lambda: [ours.search([model.aggregation.bag(x, query=True)], 20) for x, _ in queries],
        lambda: ours.search([model.aggregation.bag(x, query=True) for x, _ in queries], 20),
        rounds=2,
    )
    times = [1000 * seconds / len(queries) for seconds in (peer, one_by_one, together)]
    show(
        [f"ms a query, {images:,} images", "COLMAP", "ours", "ours, batched", "ratio"],
        [["", *times, peer / one_by_one]],
    )


def pairs():
    root, listed, database = SCRATCH / "buildings", SCRATCH / "pairs.txt", SCRATCH / "buildings.db"
    for name in ("sceaux_castle", "sacre_coeur"):
        shutil.copytree(data(name), root / name, copy_function=shutil.copyfile)
    command("fit", "sift-bow", root, "-o", SCRATCH / "buildings.safetensors")
    print(command("pairs", SCRATCH / "buildings.safetensors", root, "-k", 4, "-o", listed).output)
    castle = [f"sceaux_castle/{path.name}" for path in (root / "sceaux_castle").iterdir()]
    pycolmap.extract_features(database, root, castle)
    pycolmap.match_image_pairs(database, pairing_options=pycolmap.ImportedPairingOptions(match_list_path=listed))
    models = pycolmap.incremental_mapping(database, root, SCRATCH / "sparse")
    print(
        f"pycolmap registers {max(model.num_reg_images() for model in models.values())} of {len(castle)} castle images"
    )


for part in sys.argv[1:] or ["covers", "query", "pairs"]:
    {"covers": covers, "query": query, "pairs": pairs}[part]()
