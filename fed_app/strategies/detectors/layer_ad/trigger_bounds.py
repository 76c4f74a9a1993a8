"""The lowest and highest value to which the trigger search may set each input value."""

import numpy as np

from ...arrays import Array


def compute_bounds(inputs: Array, labels: Array, class_count: int) -> tuple[Array, Array]:
    """Return the lower and upper bounds, with one row for each target class.

    Images have one range for all values, so a row has length 1. Feature rows have a range for each
    column. Where only the target's samples reach a column's extreme, that extreme is evidence for
    the class and no trigger, so the bound is the extreme over the other classes' samples.
    """
    if inputs.ndim != 2:
        return np.full((class_count, 1), inputs.min()), np.full((class_count, 1), inputs.max())
    minima, maxima = inputs.min(axis=0), inputs.max(axis=0)
    lowest, highest = _estimate_column_ranges(inputs)
    lower, upper = np.empty((2, class_count, inputs.shape[1]), inputs.dtype)
    for target in range(class_count):
        others = inputs if (labels == target).all() else inputs[labels != target]
        other_minima, other_maxima = others.min(axis=0), others.max(axis=0)
        lower[target] = np.where(other_minima > minima, other_minima.clip(lowest, highest), lowest)
        upper[target] = np.where(other_maxima < maxima, other_maxima.clip(lowest, highest), highest)
    return lower, upper


def is_normalized(inputs: Array) -> bool:
    """Return whether all values are in [0, 1]."""
    return bool(0 <= inputs.min() <= inputs.max() <= 1)


def _estimate_column_ranges(inputs: Array) -> tuple[Array, Array]:
    """Each column's range, within the median column range of the column's median.

    The noise that honest training adds to a pattern's effect grows with the pattern's size. Without
    the limit, a rare standardized category or a column in large units would dominate the search.
    """
    minima, maxima = inputs.min(axis=0), inputs.max(axis=0)
    minimum, maximum, ranges = minima.min(), maxima.max(), maxima - minima
    # Columns in [0, 1] share one range, as pixels do.
    if is_normalized(inputs) or not ranges.any():
        return np.full_like(minima, minimum), np.full_like(maxima, maximum)
    medians, median_range = np.median(inputs, axis=0), np.median(ranges[ranges > 0])
    # A constant column, such as a category that no sample has, can still hold a trigger.
    margins, at_maximum = median_range * (ranges == 0), maxima == maximum
    return (
        np.maximum(minima - margins * at_maximum, medians - median_range),
        np.minimum(maxima + margins * ~at_maximum, medians + median_range),
    )
