"""The size of an update."""

import numpy as np

from ....arrays import Floats, compute_lower_median, divide_or_zero
from .signal import RoundContext, Signal


class UpdateNorm(Signal):
    """log(‖Δ‖ / median ‖Δ‖), and log(n / median n) for the example count n, which explains it."""

    code = "abnormal_norm"
    responds_to_adversarial_training = True
    statistics = ("norm_ratio", "count_ratio")

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        updates = context.updates
        return [_compute_log_ratios(updates.norms()), _compute_log_ratios(updates.weights)]


def _compute_log_ratios(values: Floats) -> Floats:
    ratios = divide_or_zero(values, np.array(compute_lower_median(values)))
    return np.log(np.where(ratios > 0, ratios, 1.0))
