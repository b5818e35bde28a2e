"""Where a moving camera may be: a hidden Markov model whose belief is a few dozen hypotheses.

A hypothesis is a Kalman filter of position and velocity. Each map image is a measurement that it may have made, as in
multiple hypothesis tracking, and hypotheses that meet at one image are merged. Two more states hold the rest of the
probability: anywhere on the map, and off it. H counts hypotheses, and K images.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

HYPOTHESES = 32

# Probabilities for one frame.
LEAVE = 0.06  # of leaving the map. At 0.02 a drive stays known for some frames after it has left.
RETURN = 0.1  # of coming back to it
JUMP = 0.01  # of a cut to anywhere on it

# Standard deviations, in spacings of the map's images and in frames.
SCATTER = 0.35  # of an image's position about the camera's, with no GPS noise: little more than rounding
FIRST_SPEED = 1.7  # of a new hypothesis, in either direction
ACCELERATION = 0.15
ACCELERATION_BY_SPEED = 0.05  # more, as a share of the speed

BEYOND = 2  # standard deviations. A hypothesis this far from every image has driven off the map.

# Braking, turning and turning back. Each is a copy of a leading hypothesis, at half its velocity give or take this.
MANOEUVRE_SPREADS = np.array([1.5, 6, 24])
MANOEUVRE_CHANCES = np.array([0.03, 0.004, 0.0005])
LEADERS = 2

# GPS noise is learned as this share of the squared error of predictions, over about this many frames.
NOISE_SHARE, NOISE_FRAMES = 0.3, 20
WORST_NOISE = 30  # times the present variance. A larger error is a manoeuvre.


class Hypotheses(NamedTuple):
    """Gaussians of position and velocity, alike along each axis."""

    weight: np.ndarray  # (H,)
    position: np.ndarray  # (H, 3)
    velocity: np.ndarray  # (H, 3), a frame
    covariance: np.ndarray  # (H, 3): the position's variance, its covariance with the velocity, the velocity's variance
    spacing: np.ndarray  # (H,): of the map's images there

    def take(self, rows: np.ndarray) -> "Hypotheses":
        """Copies of some."""
        return Hypotheses(*(column[rows] for column in self))

    def join(self, *others: "Hypotheses") -> "Hypotheses":
        """These, then the others."""
        return Hypotheses(*map(np.concatenate, zip(self, *others, strict=True)))


class Belief(NamedTuple):
    """The hypotheses' weights, `anywhere` and `off_map` sum to 1. The defaults are the belief before any frame."""

    hypotheses: Hypotheses = Hypotheses(np.zeros(0), np.zeros((0, 3)), np.zeros((0, 3)), np.zeros((0, 3)), np.zeros(0))
    anywhere: float = 0.5
    off_map: float = 0.5
    noise: float = 0.0  # the variance of the map's positions, as learned so far


class Images(NamedTuple):
    """The map images that one frame is weighed against."""

    ids: np.ndarray  # (K,)
    points: np.ndarray  # (K, 3)
    road: np.ndarray  # (K,): the length of road that each stands for
    spacing: np.ndarray  # (K,)
    likelihoods: np.ndarray  # (K,), relative to that of being off the map
    elsewhere: float  # the likelihood at any other image
    searched: int  # the number of images in the map


def scatter(spacing: np.ndarray, noise: float) -> np.ndarray:
    """The variance of an image's position about that of a camera which sees the same."""
    return np.maximum((SCATTER * spacing) ** 2, noise)


def predict(belief: Belief, novelty: float) -> Belief:
    """The belief one frame later. A frame of little `novelty` is unlikely to have left the map, or to follow a cut."""
    weight, position, velocity, covariance, spacing = _with_manoeuvres(belief.hypotheses)
    xx, xv, vv = covariance.T
    vv = vv + (ACCELERATION * spacing) ** 2 + ACCELERATION_BY_SPEED**2 * np.vecdot(velocity, velocity)
    covariance = np.column_stack([xx + 2 * xv + vv, xv + vv, vv])
    leave, come_back, jump = LEAVE * novelty, RETURN * novelty, JUMP * novelty
    on_map, go_on = 1 - belief.off_map, 1 - leave - jump
    return Belief(
        Hypotheses(weight * go_on, position + velocity, velocity, covariance, spacing),
        belief.anywhere * go_on + on_map * jump + belief.off_map * come_back,
        belief.off_map * (1 - come_back) + on_map * leave,
        belief.noise,
    )


def _with_manoeuvres(hypotheses: Hypotheses) -> Hypotheses:
    leaders = np.argsort(-hypotheses.weight)[:LEADERS]
    rows = np.concatenate([np.arange(len(hypotheses.weight)), np.repeat(leaders, len(MANOEUVRE_CHANCES))])
    more, copies = hypotheses.take(rows), slice(len(hypotheses.weight), None)
    kinds = np.arange(len(rows[copies])) % len(MANOEUVRE_CHANCES)
    more.weight[leaders] *= 1 - MANOEUVRE_CHANCES.sum()
    more.weight[copies] *= MANOEUVRE_CHANCES[kinds]
    more.velocity[copies] /= 2
    more.covariance[copies, 1] = 0
    more.covariance[copies, 2] = (MANOEUVRE_SPREADS[kinds] * more.spacing[copies]) ** 2
    return more


class Update:
    """Bayes' rule for one frame, from the `prior` belief and the likelihoods of some `images`.

    A hypothesis gains weight by the likelihood of the images around it, and shares that weight out among them.
    """

    def __init__(self, prior: Belief, images: Images) -> None:
        self.prior, self.images = prior, images
        hypotheses = prior.hypotheses
        self.scatter = scatter(hypotheses.spacing, prior.noise)
        self.variance = hypotheses.covariance[:, 0] + self.scatter
        self.squared_errors = cdist(hypotheses.position, images.points, "sqeuclidean")
        # The camera keeps to a road, so the density is that of one dimension.
        at_image = _gaussian(self.squared_errors, self.variance[:, None]) * images.road
        at_any = at_image.sum(1)
        scale, unseen = 1 / np.maximum(at_any, 1), np.maximum(1 - at_any, 0) * images.elsewhere
        self.gains = scale * (at_image @ images.likelihoods) + unseen
        self.shares = at_image * images.likelihoods * (scale / self.gains)[:, None]  # (H, K)
        self.unseen_shares = unseen / self.gains  # (H,): for the images that are not among these
        self.off_map = prior.off_map
        if len(hypotheses.weight) and len(images.ids):
            best = hypotheses.weight.argmax()  # only around this one are all the map's images among these
            if self.squared_errors[best].min() > BEYOND**2 * self.variance[best]:
                self.off_map += hypotheses.weight[best]

    def probabilities(self) -> np.ndarray:
        """Of being at each image (K,), with the frame at its full weight."""
        weights, new, _ = self._weights(1.0)
        return weights @ self.shares + new

    def posterior(self, novelty: float) -> Belief:
        """The belief after the frame, with its gains raised to the power `novelty`."""
        old, (weights, new, off_map) = self.prior.hypotheses, self._weights(novelty)
        unseen = weights * self.unseen_shares
        best = np.argsort(-np.concatenate([weights @ self.shares + new, unseen]))[:HYPOTHESES]
        seen, coasting = best[best < len(new)], best[best >= len(new)] - len(new)
        pairs = weights[:, None] * self.shares[:, seen]
        kept = self._merged(seen, pairs, new[seen]).join(old._replace(weight=unseen).take(coasting))
        errors = np.minimum(self.squared_errors[:, seen], WORST_NOISE * self.scatter[:, None])
        noise_step = NOISE_SHARE * np.vdot(pairs, errors) - pairs.sum() * self.prior.noise
        anywhere = max(1 - kept.weight.sum() - off_map, 0)  # with the weight of the hypotheses that were dropped
        return Belief(kept, anywhere, off_map, self.prior.noise + novelty * noise_step / NOISE_FRAMES)

    def _weights(self, novelty: float) -> tuple[np.ndarray, np.ndarray, float]:
        """The posterior of each hypothesis (H,), of a new one at each image (K,), and of being off the map."""
        prior, images = self.prior, self.images
        weights = prior.hypotheses.weight * self.gains**novelty
        new = prior.anywhere / images.searched * images.likelihoods**novelty
        rest = prior.anywhere * max(1 - len(new) / images.searched, 0) * images.elsewhere**novelty
        total = weights.sum() + new.sum() + rest + self.off_map
        return weights / total, new / total, self.off_map / total

    def _merged(self, seen: np.ndarray, pairs: np.ndarray, new: np.ndarray) -> Hypotheses:
        """One hypothesis at each image in `seen`, with the mean and covariance of all that arrive there.

        Old ones arrive with the weights `pairs` (H, seen), each after its Kalman update. A new one starts at rest.
        """
        old, points, spacing = self.prior.hypotheses, self.images.points[seen], self.images.spacing[seen]
        weight = pairs.sum(0) + new + 1e-300
        pairs, new = pairs / weight, new / weight
        xx, xv, vv = old.covariance.T
        position_gain, velocity_gain = xx / self.variance, xv / self.variance
        errors = (
            points.T.copy()[:, None] - old.position.T.copy()[..., None]
        )  # (3, H, seen), as a long last axis is fast
        offsets = (position_gain - 1)[:, None] * errors  # of the updated positions from the images
        velocities = old.velocity.T.copy()[..., None] + velocity_gain[:, None] * errors
        states = np.array([offsets, velocities])
        mean = np.einsum("aihk,hk->aik", states, pairs)
        between = np.einsum("aihk,bihk->abk", states * pairs, states) - np.einsum("aik,bik->abk", mean, mean)

        within = pairs.T @ np.column_stack([xx - position_gain * xx, xv - position_gain * xv, vv - velocity_gain * xv])
        within[:, 0] += new * scatter(spacing, self.prior.noise)
        within[:, 2] += new * (FIRST_SPEED * spacing) ** 2
        covariance = within + between[[0, 0, 1], [0, 1, 1]].T
        return Hypotheses(weight, points + mean[0].T, mean[1].T, covariance, spacing)


def combine(forward: Belief, backward: Belief, searched: int) -> Belief:
    """A frame's belief from the frames before it and from those after: their product over the prior that both hold.

    Only the positions of the result have a meaning.
    """
    before, after = forward.hypotheses, backward.hypotheses
    variances = before.covariance[:, :1] + after.covariance[:, 0]
    overlaps = _gaussian(cdist(before.position, after.position, "sqeuclidean"), variances)
    pairs = (before.weight * before.spacing * searched)[:, None] * after.weight * overlaps
    rows, columns = np.unravel_index(np.argsort(-pairs, axis=None)[:HYPOTHESES], pairs.shape)
    agreed = before.take(rows)._replace(weight=pairs[rows, columns])
    gain = agreed.covariance[:, :1] / variances[rows, columns, None]
    agreed.position[:] += gain * (after.position[columns] - agreed.position)
    agreed.covariance[:] *= 1 - gain
    both = agreed.join(
        before._replace(weight=before.weight * backward.anywhere),
        after._replace(weight=after.weight * forward.anywhere),
    )
    both = both.take(np.argsort(-both.weight)[:HYPOTHESES])
    anywhere = forward.anywhere * backward.anywhere
    off_map = forward.off_map * backward.off_map * RETURN / LEAVE  # in the long run, the odds of being on the map
    total = both.weight.sum() + anywhere + off_map
    noise = max(forward.noise, backward.noise)
    return Belief(both._replace(weight=both.weight / total), anywhere / total, off_map / total, noise)


def _gaussian(squared_errors: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The density in one dimension. Its exponent is cut off, since numbers that underflow are slow."""
    return np.exp(np.maximum(squared_errors * (-0.5 / variances), -100)) * (2 * np.pi * variances) ** -0.5
