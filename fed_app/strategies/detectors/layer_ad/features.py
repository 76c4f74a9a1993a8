"""Arranges a round's statistics as the input of the decision rule."""

import numpy as np

from ...arrays import Floats
from .config import CONFIG
from .measurement import Measurement
from .signals import SIGNAL_CLASSES

_SIZES = [len(signal.statistics) for signal in SIGNAL_CLASSES]
STATISTIC_NAMES = [name for signal in SIGNAL_CLASSES for name in signal.statistics]
_VIEW_COUNT, _ROUND_FEATURE_COUNT = 3, 3
_INDICES = np.arange(len(SIGNAL_CLASSES))
# For each feature, the index of its signal in `SIGNAL_CLASSES`, or −1 if it describes the round.
FEATURE_SIGNALS = np.concatenate(
    [np.tile(np.repeat(_INDICES, _SIZES), _VIEW_COUNT), _INDICES, [-1] * _ROUND_FEATURE_COUNT]
)
IS_STATISTIC = np.arange(len(FEATURE_SIGNALS)) < _VIEW_COUNT * len(STATISTIC_NAMES)


def stack_statistics(measurement: Measurement) -> Floats:
    """Return all statistics as client × statistic, with NaN for the skipped signals."""
    count = len(measurement.graph)
    blocks = [
        measurement.statistics.get(signal.code, np.full((count, size), np.nan))
        for signal, size in zip(SIGNAL_CLASSES, _SIZES, strict=True)
    ]
    return np.hstack(blocks)


def compute_features(measurement: Measurement, center: Floats, scale: Floats) -> Floats:
    """Return client × feature. The features of a skipped signal are 0.

    Each standardized statistic appears three times: as the client's value, as that value minus the
    mean of the other side of the cut, and as the mean of its own side minus that mean. No feature
    gives the size of a side.
    """
    # arcsinh and the clipping keep one attacker from shifting a side's mean far.
    values = np.arcsinh(np.nan_to_num((stack_statistics(measurement) - center) / scale))
    values = values.clip(-CONFIG.feature_limit, CONFIG.feature_limit)
    side, count = measurement.cut.side, len(values)
    sides = np.array([side, side if side.all() else ~side])
    means = sides @ values / sides.sum(axis=1, keepdims=True)
    own_mean, other_mean = means[(~side).astype(int)], means[side.astype(int)]
    significance = np.tanh(measurement.cut.significance)
    round_features = [
        *(signal.code in measurement.statistics for signal in SIGNAL_CLASSES),
        4 / count if count > 1 else 2.0,
        2 / measurement.output_count if measurement.output_count else 1.0,
        np.log(measurement.cut.significance + 0.25),
    ]
    views = [values, values - other_mean, significance * (own_mean - other_mean)]
    return np.hstack([*views, np.tile(round_features, (count, 1))])
