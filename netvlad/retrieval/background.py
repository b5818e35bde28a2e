"""What a map's images have in common, and what a query scores with those that do not show its place.

Shapes: Q queries, K candidates, S sampled images, d dimensions, r damped directions.
"""

import numpy as np
from scipy.special import ndtri

from netvlad.work import spread

SAMPLE = 256  # images, which give a query's standard deviation to about 5%
MIN_MEAN_COSINE = 0.1  # between a map's images. Where the model was trained it is lower, and damping gains nothing.
IMAGES_A_DIRECTION = 8  # with more directions than this allows, damping begins to erase single places
TRIMMED_SHARE = 0.05  # of the sample: a query's best scores, which may be right matches
# A few images cannot show how a query's cosines spread. They spread more in short vectors, and with their mean.
USUAL_DEVIATION, DEVIATION_PER_MEAN = 0.035, 0.25
USUAL_WEIGHT = 4  # images that it counts for
TAIL_DEPTH = 256  # results, where the background is read from a ranking


def sample_size(images: int) -> int:
    """How many of a map's first images the sample is drawn from. It follows a growing map in steps of about 10%."""
    step = 2 ** max(images.bit_length() - 4, 0)
    return images // step * step


def sample_ids(images: int) -> list[int]:
    """The ids of the sample of a map that holds this many images."""
    return spread(sample_size(images), SAMPLE)


class Background:
    """From the unit descriptors (S, d) of a dense map's sample.

    Far from the model's training data, such as indoors or on a railway, all images share a few directions, and those
    drown what tells places apart. The map then damps its leading directions, the first of which is nearly its mean:

        W = I + D^T diag(gains - 1) D,    gain_i = (eigenvalue_r / eigenvalue_i)^(1/4)

    and images are ranked by the cosine of W q and W x. On nordland that gains 3 points where centring loses 1.
    """

    def __init__(self, sample: np.ndarray) -> None:
        self.sample = sample
        self.directions, self.gains = sample[:0], np.zeros(0, np.float32)  # (r, d) and (r,)
        count, total = len(sample), sample.sum(0)
        mean_cosine = (total @ total - np.vecdot(sample, sample).sum()) / max(count * (count - 1), 1)
        if count >= IMAGES_A_DIRECTION and mean_cosine >= MIN_MEAN_COSINE:
            self._find_directions(count // IMAGES_A_DIRECTION)
        self.sample_lengths = self.lengths(sample)

    def _find_directions(self, count: int) -> None:
        eigenvalues, vectors = np.linalg.eigh(self.sample @ self.sample.T)
        eigenvalues, vectors = eigenvalues[::-1], vectors[:, ::-1]
        if eigenvalues[count] > 1e-4 * eigenvalues[0]:  # or the images are copies of a few
            self.directions = (vectors[:, :count] / np.sqrt(eigenvalues[:count])).T @ self.sample
            self.gains = (eigenvalues[count] / eigenvalues[:count]) ** 0.25

    @property
    def is_damped(self) -> bool:
        """Whether the map is ranked by anything but the plain cosine."""
        return len(self.gains) > 0

    def adapt(self, queries: np.ndarray) -> np.ndarray:
        """W W q / |W q| for queries (Q, d). Its product with a descriptor x, over `lengths` of x, is their cosine."""
        if not self.is_damped:
            return queries
        twice_damped = queries + (queries @ self.directions.T * (self.gains**2 - 1)) @ self.directions
        return twice_damped / self.lengths(queries)[:, None]

    def lengths(self, vectors: np.ndarray) -> np.ndarray:
        """|W x| (n,) for unit vectors (n, d)."""
        squares = 1 + (vectors @ self.directions.T) ** 2 @ (self.gains**2 - 1)
        return np.sqrt(np.maximum(squares, 1e-6))

    def moments(self, adapted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation (Q, 1) of the scores that adapted queries have with unrelated images."""
        scores = np.sort(adapted @ self.sample.T / self.sample_lengths, axis=1)
        kept = max(int(len(self.sample) * (1 - TRIMMED_SHARE)), 1)
        mean = scores[:, :kept].mean(1, keepdims=True)
        usual_variance = USUAL_DEVIATION**2 + 1 / self.sample.shape[1] + (DEVIATION_PER_MEAN * mean) ** 2
        squares = kept * scores[:, :kept].var(1, keepdims=True) + USUAL_WEIGHT * usual_variance
        return mean, np.sqrt(squares / (kept + USUAL_WEIGHT))


def tail_moments(scores: np.ndarray, images: int) -> tuple[np.ndarray, np.ndarray]:
    """`Background.moments` where there are no vectors to sample, from the best scores (Q, K) among so many `images`.

    Among normal scores, the one at rank i is about mean + deviation * ndtri(1 - i / images). This fits that line.
    """
    ranks = np.arange(min(scores.shape[1], images))
    ranks = ranks[int(np.ceil(len(ranks) * TRIMMED_SHARE)) :] if len(ranks) > 1 else ranks
    tail = np.where(np.isfinite(scores[:, ranks]), scores[:, ranks], 0)  # an image that shares no word scores 0
    expected = ndtri(1 - (ranks + 0.5) / images)
    centred = expected - expected.mean()
    slope = (tail @ centred / max(centred @ centred, 1e-6))[:, None]
    level = tail.mean(1, keepdims=True)
    # Too few scores, or none, show no spread. A share of their level stands in.
    deviation = np.maximum(slope, np.abs(level) / len(ranks) + 1e-4)
    return level - slope * expected.mean(), deviation
