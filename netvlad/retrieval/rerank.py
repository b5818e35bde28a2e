"""Re-ranking: the backbone's own features that match, and whose neighbours move with them."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from netvlad.errors import InputError
from netvlad.features.backbone import Backbone
from netvlad.features.local import ImageFeatures
from netvlad.model import Model
from netvlad.retrieval.matching import Matcher, Verdict, match

NEIGHBOURS = 8
TOLERANCE = 1.5  # in cells of the feature map
WEIGHT = 5  # of the evidence, beside the retrieval's cosine


class Reranker(Matcher):
    def __init__(self, model: Model) -> None:
        if not isinstance(model.features, Backbone):
            raise InputError(f"Re-ranking needs a model with a backbone. For {model.method}, use verify.")
        # The last stage suits aggregation, and the one before it matches better.
        features = model.features.without_last_stage()
        # Neighbouring cells are too alike for bfloat16 to tell which is nearest.
        dtype = torch.float16 if model.device.type == "cuda" else torch.float32
        super().__init__(features, model.sizing, model.device, dtype)

    def judge(self, query: ImageFeatures, candidates: Sequence[ImageFeatures]) -> Verdict:
        """Unlike one homography, local agreement allows for a street's depth."""
        found, count = match(query, candidates), len(query.positions)
        moves = found.targets - query.positions
        nearby = torch.cdist(query.positions, query.positions).topk(min(NEIGHBOURS + 1, count), largest=False).indices
        agree = (moves[:, nearby[:, 1:]] - moves[:, :, None]).norm(dim=3) < TOLERANCE / math.sqrt(count)
        support = found.mutual * agree.sum(2) / NEIGHBOURS
        # What matches in every candidate, such as road or a dashboard, says little about any.
        evidence = (support / (1 + support.sum(0))).mean(1)
        return Verdict(found.points(support >= 0.5), evidence.cpu().numpy())

    def merit(self, scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        return scores + WEIGHT * evidence
