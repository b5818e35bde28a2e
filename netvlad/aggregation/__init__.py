"""From the local features of an image to one descriptor."""

from netvlad.aggregation.bags import Bag, BagOfWords
from netvlad.aggregation.base import AGGREGATORS, Aggregator, unit
from netvlad.aggregation.gem import GeM
from netvlad.aggregation.vlad import VLAD, NetVLAD, ResidualSum

__all__ = ["AGGREGATORS", "VLAD", "Aggregator", "Bag", "BagOfWords", "GeM", "NetVLAD", "ResidualSum", "unit"]

AGGREGATORS.built_in |= {"netvlad": NetVLAD, "gem": GeM, "vlad": VLAD, "bow": BagOfWords}
