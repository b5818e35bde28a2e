"""Sequence matching: the frames of a drive are localised together, from the candidates that each one has alone.

`observations.py` weighs each frame, `belief.py` is the hidden Markov model, and `layout.py` the map's geometry.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from netvlad.errors import check_choice
from netvlad.retrieval.belief import SCATTER, Belief, Images, Update, combine, predict, scatter
from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.layout import Layout
from netvlad.retrieval.observations import Observation, Observer
from netvlad.work import progress

MODES = ("online", "offline")
DEPTH = 200  # the candidates to search for with each frame

PREDICTED = 7  # the images around the predicted position that join a frame's candidates
PLATEAU = 1.2  # two map images show one view if their scores are within this many standard deviations
LEAST_PLATEAU = 1.0  # standard deviations. Images below this are alike only in showing something else.
SAME_PLACE, OTHER_PLACE = 1, 3  # spacings. An image between these counts in part.
SMOOTHING = 0.8  # spacings. The image in the middle of the probability ranks first, not a peak at its edge.
LIKELIEST = 16  # images, which hold all the probability that matters
BLIND = 0.5  # the most confidence for a blank frame, in which the camera may have done anything


class Estimate(NamedTuple):
    """For one frame, map images with the likeliest first."""

    ids: np.ndarray
    confidence: np.ndarray


class SequenceFilter:
    """Localises a drive from the past alone, one frame at a time. `layout` defaults to the order of adding."""

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout or Layout()
        self.prior = self.belief = Belief()  # before and after the last view
        self._observer = Observer()
        nothing = Observation(np.zeros(0, np.int64), np.zeros(0), np.zeros(0), 1.0)
        self._view = nothing, self.belief  # the last view, and the belief after it
        self._ceiling = np.inf  # on the likelihoods of the last frame

    def step(self, candidates: Candidates) -> Candidates:
        """The `candidates` (Q, K) of the next frames, most often of one, reordered and with new confidences."""
        return _reordered(candidates, self.layout, list(self.estimates(candidates)))

    def estimates(self, candidates: Candidates) -> Iterator[Estimate]:
        """Take in the next frames one by one."""
        for frame in range(len(candidates.ids)):
            seen, update = self.advance(candidates, frame)
            yield _estimate(update, seen)

    def advance(self, candidates: Candidates, frame: int) -> tuple[Observation, Update]:
        """Take in one frame. A repeat is no new evidence: it is weighed in the place of the view that it repeats."""
        seen, searched = self._observer.observe(candidates, frame), candidates.searched
        moves, novelty = not seen.is_repeat, 0.0 if seen.is_repeat else seen.novelty
        if not seen.is_copy:
            self._ceiling = self._plateau(seen, searched) if seen.is_repeat else np.inf
            moves |= self._ceiling < np.inf
        seen = seen._replace(likelihoods=np.minimum(seen.likelihoods, self._ceiling))
        if moves:
            self.prior = predict(self.belief, novelty)
        update = _update(self.prior, seen, self.layout, searched)
        if moves and searched:
            self.belief = update.posterior(novelty)
        if not seen.is_repeat:
            self._view = seen, self.belief
        return seen, update

    def _plateau(self, seen: Observation, searched: int) -> float:
        """For a repeat: the likelihood of the image ahead if that shows the same view, and otherwise infinity.

        Where the map's images are all alike, as in a tunnel, an unchanging view is no sign of a stop. The camera then
        keeps its speed, and an image that scores a little higher must not draw it away.
        """
        view, belief = self._view
        view_score = view.standard_scores @ self._is_ahead(view, belief, 0, searched)
        is_next = self._is_ahead(seen, self.belief, 1, searched)
        if seen.standard_scores @ is_next > max(view_score - PLATEAU, LEAST_PLATEAU):
            return float(seen.likelihoods @ is_next)
        return np.inf

    def _is_ahead(self, seen: Observation, belief: Belief, frames: int, searched: int) -> np.ndarray:
        """(K,) bool: the candidate, if any, that the best hypothesis reaches in so many frames."""
        hypotheses = belief.hypotheses
        if not len(hypotheses.weight):
            return np.zeros(len(seen.ids), bool)
        best = hypotheses.weight.argmax()
        point = hypotheses.position[best] + frames * hypotheses.velocity[best]
        return (seen.ids[:, None] == self.layout.nearest(point, 1, searched)).any(1)


def follow(candidates: Candidates, layout: Layout | None = None, mode: str = "offline") -> Candidates:
    """The `candidates` (Q, K) of a drive's frames, reordered by their posterior and with new confidences.

    `online` uses the frames up to each one, and `offline` all of them. An image that the drive must be passing joins
    a frame's candidates even if the search missed it; its scores are NaN.
    """
    check_choice("sequence", mode, MODES)
    layout = layout or Layout()
    frames = SequenceFilter(layout).estimates(candidates) if mode == "online" else _offline(candidates, layout)
    estimates = []
    with progress("Following", len(candidates.ids), "frame") as bar:
        for estimate in frames:
            estimates.append(estimate)
            bar.update()
    return _reordered(candidates, layout, estimates)


def _offline(candidates: Candidates, layout: Layout) -> Iterator[Estimate]:
    """A two-filter smoother: the same filter runs from the end of the drive, and each frame gets both predictions."""
    frames, searched = range(len(candidates.ids)), candidates.searched
    future = list(_filtered(candidates, layout, frames[::-1]))
    for seen, forward, forward_lost in _filtered(candidates, layout, frames):
        seen_backward, backward, backward_lost = future.pop()
        seen = seen._replace(
            likelihoods=np.sqrt(seen.likelihoods * seen_backward.likelihoods),
            novelty=min(seen.novelty, seen_backward.novelty),
        )
        ids, confidence = _estimate(_update(combine(forward, backward, searched), seen, layout, searched), seen)
        # In a stop both filters have seen the same view, and their product would count it twice.
        yield Estimate(ids, np.minimum(confidence, 1 - min(forward_lost, backward_lost)))


def _filtered(candidates: Candidates, layout: Layout, frames: range) -> Iterator[tuple[Observation, Belief, float]]:
    """For each frame: its observation, the belief before it, and the probability of being lost after it."""
    sequence = SequenceFilter(layout)
    for frame in frames:
        seen, _ = sequence.advance(candidates, frame)
        yield seen, sequence.prior, sequence.belief.off_map + sequence.belief.anywhere


def _update(prior: Belief, seen: Observation, layout: Layout, searched: int) -> Update:
    """Weigh a frame's candidates, and the images around the best hypothesis."""
    ids, likelihoods, hypotheses = seen.ids, seen.likelihoods, prior.hypotheses
    if len(hypotheses.weight):
        near = layout.nearest(hypotheses.position[hypotheses.weight.argmax()], PREDICTED, searched)
        ids = np.concatenate([ids, near[(near[:, None] != ids).all(1)]])
        likelihoods = np.concatenate([likelihoods, np.full(len(ids) - len(seen.ids), seen.elsewhere)])
    road = layout.road(ids)
    spacing = np.maximum(road, layout.spacing)
    images = Images(ids, layout.points(ids), road, spacing, likelihoods, seen.elsewhere, max(searched, 1))
    return Update(prior, images)


def _estimate(update: Update, seen: Observation) -> Estimate:
    """An image's confidence is the probability of being at it or beside it."""
    images, probabilities = update.images, update.probabilities()
    likeliest = np.argsort(-probabilities)[:LIKELIEST]
    squared_spacings = scatter(images.spacing, update.prior.noise) / SCATTER**2
    distances = cdist(images.points, images.points[likeliest], "sqeuclidean") / squared_spacings[:, None]
    confidence = ((OTHER_PLACE - np.sqrt(distances)) / (OTHER_PLACE - SAME_PLACE)).clip(0, 1) @ probabilities[likeliest]
    density = np.exp(np.maximum(distances * (-0.5 / SMOOTHING**2), -100)) @ probabilities[likeliest]
    order = np.argsort(-density * probabilities**0.02)  # of several images at one spot, the likeliest
    return Estimate(images.ids[order], np.minimum(confidence[order], 1 if len(seen.ids) else BLIND))


def _reordered(candidates: Candidates, layout: Layout, estimates: Sequence[Estimate]) -> Candidates:
    """The candidates in the order of the estimates. What the search knew of an image goes with it."""
    depth = candidates.ids.shape[1]
    ids, confidence = np.full_like(candidates.ids, -1), np.zeros_like(candidates.confidence)
    sources = np.zeros_like(ids)
    for frame, estimate in enumerate(estimates):
        count = min(len(estimate.ids), depth)
        ids[frame, :count], confidence[frame, :count] = estimate.ids[:count], estimate.confidence[:count]
        sources[frame] = (ids[frame, :, None] == candidates.ids[frame]).argmax(1)
    reordered = candidates.take(sources)
    is_predicted = reordered.ids != ids
    for values in reordered:
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            values[is_predicted] = np.nan
    if layout.positions is not None:
        reordered.positions[is_predicted] = layout.positions[ids[is_predicted]]
    return reordered._replace(ids=ids, confidence=confidence)
