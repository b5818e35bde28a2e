"""What each frame of a drive says about where it is, and how much of that is news.

A hidden Markov model takes its observations to be independent. A camera's frames are not: at a red light, one wrong
match comes back for a minute. So each frame's scores are compared with those of the frames before it.
"""

from typing import NamedTuple

import numpy as np

from netvlad.retrieval.candidates import Candidates

# On nordland and london alike, one more standard deviation of score multiplies the odds of being right by about e^1.8.
SLOPE = 1.8
OWN_SHARE = 0.3  # of a frame's own mean odds in their scale. With more, frames off the map become known.
CAUTION = 2.5  # real scores have heavier tails than Gaussian ones, so chance gives odds this many times as high
OUTLIERS = 0.03  # the share of frames that say nothing of their place, such as those behind a lorry
BELOW_LAST = 0.8  # an image that is no candidate counts as this many standard deviations below the last that is
HUB_FRAMES = 15  # an image that scores high with all of this many frames suits the weather, not the place

# Cosines between the scores of two frames.
SAME = 0.99999  # the very same picture
REPEAT = 0.98  # the same view, through a sensor's noise
STALE, FRESH = 0.85, 0.4  # novelty rises from its least to 1 between these
LEAST_NOVELTY = 0.25  # with less, a slow camera gathers too little evidence to be found

# Noise moves weak scores further, so a view also repeats if it changes by this share of what recent views did.
STILL_SHARE, CHANGE_VIEWS = 0.25, 8

SLOTS = 2**14  # scores are kept by id modulo this, so that the cost is the same for any map; a clash is slight noise


class Observation(NamedTuple):
    """One frame. A likelihood is relative to that of being off the map."""

    ids: np.ndarray  # (K,): its candidates; none for a blank frame
    standard_scores: np.ndarray  # (K,)
    likelihoods: np.ndarray  # (K,): of being at each candidate
    elsewhere: float  # the likelihood of being at any other image
    novelty: float = 1.0  # from 0 to 1: the share of a new frame's weight that it deserves
    is_repeat: bool = False  # it shows the view of the last frame that was no repeat
    is_copy: bool = False  # it is the frame before it, to the pixel


class Observer:
    """Turns the frames of one drive, in order, into observations."""

    def __init__(self) -> None:
        self._last = np.zeros(SLOTS, np.float32)  # the scores of the frame before
        self._view = np.zeros(SLOTS, np.float32)  # those of the last frame that was no repeat
        self._recent = np.zeros(SLOTS, np.float32)  # a mean over the last few views
        self._hubs = np.zeros(SLOTS, np.float32)  # a fading sum over the views before the last
        self._hub_frames = 0.0  # how many frames that sum is worth
        self._view_ids, self._view_scores = np.zeros(0, np.int64), np.zeros(0)
        self._novelty = 0.0  # of the last view
        self._change = 0.0  # one less the cosine of a view with the view before, typically

    def observe(self, candidates: Candidates, frame: int) -> Observation:
        """The observation for row `frame` of `candidates`."""
        is_real = candidates.ids[frame] >= 0
        # Re-ranking may have reordered the candidates, and then the first takes the highest score.
        ids, scores = (
            candidates.ids[frame][is_real],
            -np.sort(-candidates.standard_scores[frame][is_real].astype(float)),
        )
        if not len(ids):
            return Observation(ids, scores, scores, 1.0)
        profile = np.zeros(SLOTS, np.float32)
        profile[ids % SLOTS] = np.maximum(scores - max(scores.min(), 0), 0)
        is_copy, change = _cosine(profile, self._last) > SAME, 1 - _cosine(profile, self._view)
        is_repeat, self._last = change < max(STILL_SHARE * self._change, 1 - REPEAT), profile
        if not is_repeat:
            if len(self._view_ids):
                self._change += (change - self._change) / CHANGE_VIEWS
            self._turn_to(profile, ids, scores)
        hubs = self._hubs[ids % SLOTS] / (self._hub_frames + 2)  # the 2 distrusts a mean of few frames
        likelihoods, elsewhere = _likelihoods(scores - hubs, scores.min() - BELOW_LAST, candidates.searched)
        return Observation(ids, scores, likelihoods, elsewhere, self._novelty, is_repeat, is_copy)

    def _turn_to(self, view: np.ndarray, ids: np.ndarray, scores: np.ndarray) -> None:
        kept = 1 - self._novelty / HUB_FRAMES
        self._hubs *= kept
        self._hubs[self._view_ids % SLOTS] += self._novelty * np.maximum(self._view_scores, 0)
        self._view_ids, self._view_scores = ids, scores
        self._hub_frames = kept * self._hub_frames + self._novelty
        self._novelty = min(max((STALE - _cosine(view, self._recent)) / (STALE - FRESH), LEAST_NOVELTY), 1.0)
        self._view, self._recent = view, (self._recent + view) / 2


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(first @ second) / max(float(first @ first) * float(second @ second), 1e-30) ** 0.5


def _likelihoods(scores: np.ndarray, other_score: float, searched: int) -> tuple[np.ndarray, float]:
    """For the candidates' standard `scores` (K,), and for the rest of the `searched` images at `other_score`."""
    # Bags of words give scores of 30 and more, also to wrong images. Far beyond chance, more means little more.
    knee = np.sqrt(2 * np.log(searched)) + 1.5
    odds = np.exp(SLOPE * (np.minimum(scores, knee) + np.log1p(np.maximum(scores - knee, 0))))
    normal_mean = np.exp(SLOPE**2 / 2)  # what the odds would average if the scores were Gaussian
    other_odds = np.exp(SLOPE * min(other_score, SLOPE / 2))
    own_mean = (odds.sum() + other_odds * max(searched - len(odds), 0)) / searched
    # Over `own_mean`, some image always looks right. Over `normal_mean`, a crowd of look-alikes all do.
    scale = CAUTION * own_mean**OWN_SHARE * normal_mean ** (1 - OWN_SHARE)
    return odds / scale + OUTLIERS, float(other_odds / scale + OUTLIERS)
