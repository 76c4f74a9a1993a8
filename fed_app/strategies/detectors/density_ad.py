"""Density-AD: Algorithm 3 of Ranjan et al., on the graph of update correlations."""

import numpy as np

from ..arrays import Floats, Mask
from .detector import Detection
from .sides import PartitionDetector, Variant, exclude_correlated_cluster

# A density increase of at most this tolerance is treated as floating-point rounding error.
_TOLERANCE = 1e-12


class DensityADDetector(PartitionDetector):
    """Partitions the correlation graph by removing clients to increase the mean edge weight.

    The partition with the higher median edge weight is excluded. If `variant` is "author", density
    is the mean degree, and the removed clients' mean degree is compared with the others' median
    edge weight.

    Assumes that attackers exist and have more highly correlated updates than honest clients. It
    excludes at least one client in nearly every round.
    """

    def partition_graph(self, graph: Floats) -> Detection:
        return split_by_density(graph, self.variant)


def split_by_density(graph: Floats, variant: Variant = "paper") -> Detection:
    """Run Density-AD on the zero-diagonal correlation matrix `graph`."""
    sparse = _remove_sparse_nodes(graph, variant)
    if not sparse.any():
        return Detection(np.ones(len(graph)), correlation=graph)

    def is_more_correlated() -> bool:
        edges = _get_edge_weights(graph, sparse)
        statistic = 2 * edges.sum() / sparse.sum() if variant == "author" else np.median(edges)
        return bool(statistic > np.median(_get_edge_weights(graph, ~sparse)))

    return exclude_correlated_cluster(graph, sparse, is_more_correlated)


def _remove_sparse_nodes(graph: Floats, variant: Variant) -> Mask:
    """Visit the nodes once, and return a mask of those whose removal raised the density."""

    def compute_density(degree_sum: float, node_count: int) -> float:
        return degree_sum / (node_count * (node_count - 1 if variant == "paper" else 1))

    count = len(graph)
    # The paper visits the last node first. The author's code never visits it.
    nodes, min_count = (range(count)[::-1], 2) if variant == "paper" else (range(count - 1), 1)
    sparse = np.zeros(count, dtype=bool)
    degrees = graph.sum(axis=1)
    total = degrees.sum()
    for node in nodes:
        if count == min_count:
            break
        without = total - 2 * degrees[node]
        if compute_density(without, count - 1) > compute_density(total, count) + _TOLERANCE:
            sparse[node] = True
            degrees -= graph[node]
            total, count = without, count - 1
    return sparse


def _get_edge_weights(graph: Floats, side: Mask) -> Floats:
    return graph[np.triu(np.outer(side, side), 1)]
