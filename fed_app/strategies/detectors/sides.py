"""What MST-AD and Density-AD share: the variants, the graph and the choice of a partition."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Literal, get_args

import numpy as np

from ..arrays import Floats, Mask
from ..correlation import compute_correlation
from ..geometry import compute_cosines
from ..updates import Updates
from .detector import Detection, Detector

Variant = Literal["paper", "author"]
"""The algorithm as printed by Ranjan et al., or as in the first author's public code."""


class PartitionDetector(Detector):
    """Excludes one of two partitions of the complete graph of updates.

    The edge weights are Pearson correlations, or cosines if `variant` is "author".
    """

    def __init__(self, *, variant: Variant = "paper") -> None:
        if variant not in get_args(Variant):
            raise ValueError(f"variant must be 'paper' or 'author', not {variant!r}")
        self.variant = variant

    def detect(self, updates: Updates) -> Detection:
        if len(updates) <= 2:
            return Detection.from_too_few_updates(updates)
        if self.variant == "paper":
            return self.partition_graph(compute_correlation(updates))
        graph = compute_cosines(updates)
        np.fill_diagonal(graph, 0.0)
        return self.partition_graph(graph)

    @abstractmethod
    def partition_graph(self, graph: Floats) -> Detection:
        """Return the detection for the zero-diagonal adjacency matrix `graph`."""


def exclude_correlated_cluster(
    graph: Floats, side: Mask, is_more_correlated: Callable[[], bool]
) -> Detection:
    """Exclude a single-client partition, or else `side` if `is_more_correlated()`, or else `~side`.

    A client's score is its mean correlation with the excluded partition minus its mean correlation
    with the accepted partition.
    """
    if 1 in (side.sum(), (~side).sum()):
        excluded = side if side.sum() == 1 else ~side
        reason = "singleton_cluster"
    else:
        excluded = side if is_more_correlated() else ~side
        reason = "higher_correlation_cluster"
    scores = _compute_mean_edge_weight(graph, excluded) - _compute_mean_edge_weight(
        graph, ~excluded
    )
    return Detection.excluding(excluded, reason, scores, graph)


def _compute_mean_edge_weight(graph: Floats, side: Mask) -> Floats:
    means: Floats = graph @ side / np.maximum(side.sum() - side, 1)
    return means
