"""What a model's clusters collect, shown on queries and their matches."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageColor

from netvlad.aggregation import ResidualSum, unit
from netvlad.evaluation.recall import Outcome
from netvlad.features.backbone import Backbone
from netvlad.images.decode import decode, reduced_jpeg
from netvlad.model import Model
from netvlad.work import spread

PAIRS = 3  # of a query and its best match
COLOURS = ("#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")  # of Okabe and Ito, for any colour vision
CATCH_ALL_SHARE = 0.4  # training tends to send all that it ignores, such as road and sky, to one cluster
OVERLAY_PIXELS = 400 * 280
PATCH_CELLS = 4  # the side of an example, in cells of the feature map
PATCH_SIDE = 72  # pixels


class Cluster(NamedTuple):
    """One NetVLAD or VLAD cluster, as the report shows it."""

    number: int
    colour: str | None  # None for a catch-all, which would paint the picture over
    share: float  # of the shown images' local features, in percent
    patches: list[bytes]  # JPEG: from each image that has the cluster, the spot assigned to it most firmly


class ClusterPictures(NamedTuple):
    """The report's section on clusters: a few of the model's `total`, and the images that they are drawn on."""

    total: int
    clusters: list[Cluster]
    overlays: list[bytes]  # JPEG: a query, its best match, the next query and so on


def cluster_pictures(outcome: Outcome, model: Model | None) -> ClusterPictures | None:
    """The few clusters that some hits share most with their matches. None for a model with no clusters to draw."""
    if not (model and isinstance(model.features, Backbone) and isinstance(model.aggregation, ResidualSum)):
        return None
    images = [decode(path, model.sizing) for path in _shown_images(outcome)]
    assignments = [_assignments(model, image) for image in images]
    hard_assignments = [soft.argmax(2) for soft in assignments]
    total = assignments[0].shape[2]
    shares = np.array([np.bincount(cells.ravel(), minlength=total) / cells.size for cells in hard_assignments])
    clusters = []
    for number, colour in _choose_clusters(shares).items():
        patches = [_patch(images[row], assignments[row], number) for row in np.flatnonzero(shares[:, number])]
        clusters.append(Cluster(number, colour, 100 * shares[:, number].mean(), patches))
    overlays = [_overlay(image, cells, clusters) for image, cells in zip(images, hard_assignments, strict=True)]
    return ClusterPictures(total, clusters, overlays)


def _shown_images(outcome: Outcome) -> list[str]:
    """A query, its best match, the next query and so on: of a few hits, or with none of the first query."""
    split, best = outcome.split, outcome.ranking.ids[:, 0]
    hits = np.flatnonzero(outcome.right[:, 0])
    paths = []
    for row in hits[spread(len(hits), PAIRS)].tolist() or [0]:
        paths += [split.queries.paths[row], split.database.paths[best[row]]]
    return paths


def _choose_clusters(shares: np.ndarray) -> dict[int, str | None]:
    """The clusters to show and their colours, from each cluster's share (images, K) of each image's features."""
    in_common = np.minimum(shares[::2], shares[1::2]).sum(0)  # the histogram intersection of each pair
    is_catch_all = shares.mean(0) > CATCH_ALL_SHARE
    order = [int(number) for number in np.argsort(-in_common, kind="stable") if shares[:, number].any()]
    coloured = [number for number in order if not is_catch_all[number]]
    catch_alls = [number for number in order if is_catch_all[number]]
    return dict(zip(coloured, COLOURS, strict=False)) | dict.fromkeys(catch_alls)


@torch.no_grad()
def _assignments(model: Model, pixels: np.ndarray) -> np.ndarray:
    """The assignment (rows, columns, K) of each cell of the feature map to each cluster."""
    assert isinstance(model.aggregation, ResidualSum)
    features = model.features(torch.tensor(pixels[None], device=model.device))
    descriptors = unit(model.aggregation.prepare(features.descriptors.float()))
    assignments = model.aggregation.assign(descriptors, descriptors.new_ones(1))[0].float().cpu().numpy()
    columns = len(np.unique(features.positions[..., 0].cpu().numpy()))
    return assignments.reshape(-1, columns, assignments.shape[1])


def _overlay(pixels: np.ndarray, cells: np.ndarray, clusters: list[Cluster]) -> bytes:
    """The image in grey, tinted where `cells` (rows, columns) holds one of the clusters."""
    tints = np.zeros((*cells.shape, 4), np.uint8)
    for cluster in clusters:
        if cluster.colour:
            tints[cells == cluster.number] = *ImageColor.getrgb(cluster.colour), 150
    grey = Image.fromarray(pixels).convert("L").convert("RGBA")
    grey.alpha_composite(Image.fromarray(tints).resize(grey.size, Image.Resampling.NEAREST))
    return reduced_jpeg(grey.convert("RGB"), OVERLAY_PIXELS)


def _patch(pixels: np.ndarray, assignments: np.ndarray, number: int) -> bytes:
    """A JPEG of the spot that is assigned most firmly to the cluster `number`."""
    weights = np.where(assignments.argmax(2) == number, assignments[..., number], -1)
    size, cell = np.array(pixels.shape[:2]), pixels.shape[0] / len(weights)
    side = min(round(PATCH_CELLS * cell), *size)
    centre = (np.array(np.unravel_index(weights.argmax(), weights.shape)) + 0.5) * cell
    top, left = np.clip(centre - side / 2, 0, size - side).astype(int)
    patch = Image.fromarray(pixels[top : top + side, left : left + side])
    return reduced_jpeg(patch.resize((PATCH_SIDE, PATCH_SIDE)), PATCH_SIDE**2)
