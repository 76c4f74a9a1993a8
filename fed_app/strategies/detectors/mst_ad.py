"""MST-AD: Algorithm 2 of Ranjan et al., on the graph of update correlations."""

import numpy as np

from ..arrays import Floats, Mask
from .detector import Detection
from .sides import PartitionDetector, Variant, exclude_correlated_cluster


class MstADDetector(PartitionDetector):
    """Removes the minimum-weight edge of the correlation graph's maximum spanning tree.

    The subtree with the higher median edge weight is excluded. If `variant` is "author", it is the
    subtree whose edges start at clients with the higher mean degree in the whole graph.

    Assumes that attackers exist and have more highly correlated updates than honest clients. It
    excludes at least one client in every round.
    """

    def partition_graph(self, graph: Floats) -> Detection:
        return cut_tree(graph, self.variant)


def cut_tree(graph: Floats, variant: Variant = "paper") -> Detection:
    """Run MST-AD on a correlation matrix of three or more clients."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    # Single linkage is Kruskal's algorithm: merge k adds the edge with the k-th largest weight.
    count = len(graph)
    merges = linkage(1.0 - squareform(graph, checks=False), method="single")
    children, edges = merges[:, :2].astype(int), 1.0 - merges[:-1, 2]
    on_side = np.zeros(2 * count - 2, dtype=bool)  # Indexed by dendrogram node, except the root.
    on_side[children[-1, 0]] = True
    for merge in reversed(range(count - 2)):
        on_side[children[merge]] = on_side[count + merge]
    side, own = on_side[:count], on_side[count:]

    def is_more_correlated() -> bool:
        if variant == "author":
            return _compute_mean_degree(graph, side) > _compute_mean_degree(graph, ~side)
        return bool(np.median(edges[own]) > np.median(edges[~own]))

    return exclude_correlated_cluster(graph, side, is_more_correlated)


def _compute_mean_degree(graph: Floats, side: Mask) -> float:
    """Average the weighted degree in `graph` of each subtree edge's lower-indexed client."""
    from scipy.sparse.csgraph import minimum_spanning_tree

    # SciPy treats a weight of 0 as a missing edge, so the distances are at least 1.
    starts, _ = minimum_spanning_tree(np.triu(2.0 - graph[np.ix_(side, side)], 1)).nonzero()
    return float(graph[side].sum(axis=1)[starts].mean())
