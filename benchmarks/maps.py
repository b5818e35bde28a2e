"""Dense maps: `maps.py MODEL VECTORS.npz [london] [million] [frames] [pairs]`.

VECTORS.npz is from `netvlad embed MODEL $NETVLAD_DATA/london/images -o VECTORS.npz`. Times are CPU time, so set
OMP_NUM_THREADS=1. `million` writes 17 GB to the temporary folder.
"""

import gc
import sys
import time
import tracemalloc

import faiss
import numpy as np
from common import SCRATCH, data, python, show
from PIL import Image
from scipy.sparse import csr_array

import netvlad
from netvlad.images.find import images_in
from netvlad.retrieval import neighbours
from netvlad.retrieval.descriptors import Descriptors

RANDOM = np.random.default_rng(0)
BATCH = 4096

# In a process of its own: the CPU time and the memory that a map adds to one that has searched a tiny map.
OPEN = """import ctypes, sys, time, numpy, psutil, netvlad
model = netvlad.load(sys.argv[1], "cpu")
def search(folder):
    stored = netvlad.Map(folder, model)
    stored.search_vectors(numpy.ones(model.dim)), "a name" in stored
    [segment.positions for segment in stored.catalogue.segments]
    ctypes.CDLL(None).malloc_trim(0)
    return stored, time.process_time(), psutil.Process().memory_info().rss
netvlad.Map(sys.argv[3], model).add_vectors(numpy.random.rand(100, model.dim))
before, after = search(sys.argv[3]), search(sys.argv[2])
print(after[1] - before[1], (after[2] - before[2]) / len(after[0]))"""


def cpu_time(function, *arguments, **options):
    start = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - start, result


def real(*folders):
    """The descriptors of the images in these folders of `london`, and their names."""
    chosen = [row for row, name in enumerate(NAMES) if name.startswith(folders)]
    return VECTORS[chosen], [NAMES[row] for row in chosen]


def generated(count, sources):
    """Random blends of four real descriptors. Their scores with a query spread as widely as those of the real ones."""
    rows, signs = RANDOM.integers(len(sources), size=4 * count), RANDOM.choice(np.float32([-0.5, 0.5]), 4 * count)
    vectors = csr_array((signs, rows, 4 * np.arange(count + 1)), shape=(count, len(sources))) @ (sources - MEAN)
    vectors += MEAN
    vectors /= np.sqrt(np.vecdot(vectors, vectors))[:, None]
    return vectors


def positions(count):
    return [{"latitude": 51.5, "longitude": -0.1, "x": east, "y": 0} for east in range(count)]


def best_rows(stored, queries):
    return np.array([stored.search_vectors(query)[0][0].row for query in queries])


def london():
    rows = []
    for split in ("train", "val", "test"):
        (database, names), queries = real(f"{split}/database"), real(f"{split}/queries")[0]
        netvlad.Map(SCRATCH / split, MODEL).add_vectors(database, names, positions(len(names)))
        tracemalloc.start()
        stored = netvlad.Map(SCRATCH / split, MODEL)
        stored.search_vectors(queries[0])
        gc.collect()
        memory = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        memory += sum(block.scanner.codes.size() for block in stored._database.index.blocks.values() if block.scanner)
        seconds, found = cpu_time(best_rows, stored, queries)
        same = 100 * np.mean(found == (queries @ database.T).argmax(1))
        rows.append([split, len(stored), memory / len(stored), same, 1000 * seconds / len(queries)])
    show(["london", "images", "bytes of memory each", "best as exact search's, %", "ms a query"], rows)


def build_city(folder, size, queries):
    """The real val and test databases amid blends of the train district. Returns each query's exact best row."""
    stored, sources = netvlad.Map(folder, MODEL), real("train/")[0]
    database, best, best_scores = real("val/database", "test/database")[0], np.zeros(len(queries), int), -1
    middle = size // 2 // BATCH * BATCH
    for start in range(0, size, BATCH):
        vectors = generated(min(BATCH, size - start), sources)
        if start == middle:
            vectors[: len(database)] = database
        stored.add_vectors(
            vectors, [f"{row:0100}.jpg" for row in range(start, start + len(vectors))], positions(len(vectors))
        )
        scores = queries @ vectors.T
        best = np.where(scores.max(1) > best_scores, start + scores.argmax(1), best)
        best_scores = np.maximum(best_scores, scores.max(1))
    return best, (best >= middle) & (best < middle + len(database))


def measure_city(folder, queries, best, is_real):
    stored = netvlad.Map(folder, MODEL)
    # All of FAISS's index would take 16 GB. A slice of 1 GB is far beyond the caches, so its time scales.
    flat, slices = faiss.IndexFlatIP(4096), 16
    flat.add(RANDOM.random((len(stored) // slices, 4096), np.float32))
    best_rows(stored, queries)  # so that the vectors come from the system's cache, as FAISS's come from memory
    ours, theirs, found = 0, [], []
    for part in np.array_split(queries, 20):  # taking turns
        theirs.append(slices * cpu_time(flat.search, part[:1, :4096].copy(), 5)[0])
        seconds, rows = cpu_time(best_rows, stored, part)
        ours, found = ours + seconds / len(queries), [*found, *rows]
    opening, memory = map(float, python("-c", OPEN, MODEL_FILE, folder, SCRATCH / "tiny").output.split())
    is_same = np.array(found) == best
    show(
        ["", "ms a query", "bytes of memory each", "exact best, %", "where it is real, %", "opening s"],
        [
            ["FAISS flat, 4,096 dimensions", 1000 * np.mean(theirs), 4 * 4096, 100, 100, None],
            [f"Map, {MODEL.dim:,}", 1000 * ours, memory, 100 * is_same.mean(), 100 * is_same[is_real].mean(), opening],
        ],
    )
    print(f"{np.mean(theirs) / ours:.1f} times the speed. The best match is real for {is_real.mean():.0%} of queries.")


def million():
    queries = real("test/queries")[0]
    measure_city(SCRATCH / "city", queries, *build_city(SCRATCH / "city", 1_000_000, queries))


def frames(window=256):
    """The mean over a window of frames, merges included. The frames between the windows are added 512 at a time."""
    stored, sources, rows = netvlad.Map(SCRATCH / "frames", MODEL), real("")[0], []
    photos = map(Image.open, images_in(data("london/images/train/database")))

    def by_vector(vectors):
        for vector in vectors:
            stored.search_vectors(vector, k=1, skip_recent=30)
            stored.add_vectors(vector)

    def by_image(count):
        for _, photo in zip(range(count), photos, strict=False):
            stored.search(photo, k=1, skip_recent=30)
            stored.add(photo)

    for frame in (300, 30_000):
        while (left := frame - window // 2 - len(stored)) > 0:
            stored.add_vectors(generated(min(left, 512), sources))
        vectors = generated(window, sources)
        by_image(1)
        seconds = [cpu_time(by_vector, vectors)[0] / window, cpu_time(by_image, 32)[0] / 32]
        rows.append([frame, *(1000 * part for part in seconds), len(stored.catalogue.segments)])
    show(["frame", "ms by vector", "ms by image", "segments"], rows)


def pairs(k=20):
    """The graph is used at every size here. Only the real images' partners are checked."""
    neighbours.MAX_EXACT["cpu"], rows = 0, []
    asked = real("val/", "test/")[0]
    for size in (len(VECTORS), 20_000):
        vectors = np.vstack([asked, real("train/")[0], generated(size - len(VECTORS), real("train/")[0])])
        exact = np.argsort(-asked @ vectors.T, axis=1)[:, 1 : k + 1]
        order = RANDOM.permutation(size)
        with Descriptors(size, MODEL.dim, SCRATCH) as descriptors:
            descriptors.fill([vectors[order]])
            seconds, found = cpu_time(neighbours.nearest_neighbours, descriptors, k, MODEL.device)
        kept = (exact[:, :, None] == order[found][order.argsort()][: len(asked), None]).any(2)
        rows.append([size, 1000 * seconds / size, 100 * kept.mean(), 100 * kept[:, :5].mean()])
    show(["images", "ms each", f"of the exact {k} partners, %", "of the best 5, %"], rows)


MODEL_FILE = sys.argv[1]
MODEL = netvlad.load(MODEL_FILE, "cpu")
with np.load(sys.argv[2]) as file:
    NAMES, VECTORS = file["names"].tolist(), file["embeddings"]
MEAN = VECTORS.mean(0)
if __name__ == "__main__":
    parts = {"london": london, "million": million, "frames": frames, "pairs": pairs}
    for part in sys.argv[3:] or parts:
        parts[part]()
