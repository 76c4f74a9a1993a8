"""What an anchor, or the lack of one, implies for a side of the cut.

These tests hold for any model, so they bound the rule, which knows only its tuning cases.
"""

from typing import NamedTuple

import numpy as np

from ...arrays import Mask
from .config import CONFIG
from .features import STATISTIC_NAMES, stack_statistics
from .measurement import Measurement
from .signals.anchor_correlation import AnchorCorrelation
from .signals.sparse_trigger import SparseTrigger

MISLABELS, REVERSES = "mislabels_server_samples", "reverses_updates"


class RefutedSide(NamedTuple):
    """The clients of a side, and the reason code of the test that they failed."""

    members: Mask
    code: str


def find_refuted_side(measurement: Measurement, is_tested: Mask) -> RefutedSide | None:
    """Return the `is_tested` members of the side of a significant cut that fails a test, if any."""
    cut = measurement.cut
    sides = cut.side & is_tested, ~cut.side & is_tested
    if cut.significance < CONFIG.side_test_significance or not all(map(np.any, sides)):
        return None
    statistics = stack_statistics(measurement)
    means = [dict(zip(STATISTIC_NAMES, statistics[s].mean(axis=0), strict=True)) for s in sides]
    comparisons = list(zip(sides, means, means[::-1], strict=True))
    for members, own, other in comparisons:
        if _is_mislabeling(own, other):
            return RefutedSide(members, MISLABELS)
        # With two classes, label skew also makes the sides' updates opposite.
        if measurement.output_count > 2 and _is_reversing(own, other):
            return RefutedSide(members, REVERSES)
    # Trigger inversion tells a backdoor from other data, which an anchor's correlation cannot.
    if cut.significance >= 1 and SparseTrigger.code not in measurement.statistics:
        for members, own, other in comparisons:
            if own["anchor_edge"] < other["anchor_edge"]:
                return RefutedSide(members, AnchorCorrelation.code)
    return None


def find_protected_majority(measurement: Measurement) -> Mask:
    """Return the larger side of a significant cut if there is no anchor, and otherwise nobody.

    A minority can give its updates any shape. It could otherwise make the majority look like
    attackers, and so take over the model.
    """
    cut, side = measurement.cut, measurement.cut.side
    if measurement.has_anchor or cut.significance < CONFIG.side_test_significance:
        return np.zeros_like(side)
    return 2 * cut.side_sizes > len(side)


def _is_mislabeling(own: dict[str, float], other: dict[str, float]) -> bool:
    """Return whether a side separates the classes about as well as the other, under wrong names."""
    ratio, accuracy = CONFIG.side_test_ratio, other["cluster_accuracy"]
    is_wrong = max(own["cluster_accuracy"], 0) < (1 - ratio) * accuracy and accuracy > 1 - ratio
    renamed = [side["cluster_accuracy"] + side["cluster_permutation"] for side in (own, other)]
    return is_wrong and renamed[0] > ratio * renamed[1]


def _is_reversing(own: dict[str, float], other: dict[str, float]) -> bool:
    """Return whether a side's updates are the negative of the other's, and ascend the loss."""
    coherence = np.sqrt(max(own["edge_within"], 0) * max(other["edge_within"], 0))
    return bool(
        0 < CONFIG.side_test_ratio * coherence < -own["edge_across"]
        and own["cluster_descent"] < 0 < other["cluster_descent"]
        and own["cluster_accuracy"] < other["cluster_accuracy"]
    )
