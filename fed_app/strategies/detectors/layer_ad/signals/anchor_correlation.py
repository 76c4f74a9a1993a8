"""The correlation with trusted clients or with the server's own update."""

from ....arrays import Floats
from .signal import Requirement, RoundContext, Signal


class AnchorCorrelation(Signal):
    """A client's mean edge to the anchors, which identifies the honest side of a cut."""

    code = "apart_from_anchor"
    requirement = Requirement.ANCHOR
    statistics = ("anchor_edge",)

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        assert context.anchor_edges is not None
        return [context.anchor_edges]
