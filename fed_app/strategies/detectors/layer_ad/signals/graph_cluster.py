"""The shape of the correlation graph around each client."""

import numpy as np

from ....arrays import Floats, divide_or_zero
from .signal import RoundContext, Signal


class GraphCluster(Signal):
    """A client's mean edge within its side of the cut and across it, and its heaviest edge.

    Attackers share an objective, so they form the tighter cluster (Ranjan et al., Eq. 3). Copies
    of one update have an edge of 1, and negated updates have negative edges across the cut.
    """

    code = "correlated_cluster"
    responds_to_adversarial_training = True
    statistics = ("edge_within", "edge_across", "heaviest_edge", "uniqueness")
    uses_cut = True

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        graph, side = context.graph, context.cut.side
        is_same_side = side[:, None] == side
        within = divide_or_zero(np.vecdot(graph, is_same_side), is_same_side.sum(axis=1) - 1)
        across = divide_or_zero(np.vecdot(graph, ~is_same_side), (~is_same_side).sum(axis=1))
        heaviest = graph.max(axis=1)
        return [within, across, heaviest, np.log(1.001 - heaviest)]
