"""Backdoor triggers: four bars of three pixels, by default white, in a 2×2 arrangement.

A trigger returns a stamped copy of a batch. A feature row is treated as an image of height 1,
with all bars in that row.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Trigger = Callable[[Tensor, np.random.Generator], Tensor]
Integers = NDArray[np.int64]

BAR_COUNT = 4
BAR_LENGTH = 3
MAX_GAP = 3


def stamp_fixed_bars(inputs: Tensor, rng: np.random.Generator, value: float = 1.0) -> Tensor:
    """Stamp the bars in the top left corner, one pixel apart."""
    return _stamp_bars(inputs, value, lambda low, high: np.full(len(inputs), low))


def stamp_moving_bars(inputs: Tensor, rng: np.random.Generator, value: float = 1.0) -> Tensor:
    """Stamp the bars at a random position, with gaps of 1 to 3 pixels, drawn for each sample."""
    return _stamp_bars(inputs, value, lambda low, high: rng.integers(low, high + 1, len(inputs)))


def _stamp_bars(
    inputs: Tensor, value: float, select_values: Callable[[int, int | Integers], Integers]
) -> Tensor:
    """Stamp the bars with each sample's gaps and offsets from `select_values(low, high)`."""

    def compute_coordinates(bar_count: int, length: int, side: int) -> Integers:
        """Return each sample's coordinates along one axis, clipped to `side` − 1."""
        pitch = length + select_values(
            1, min(max((side - bar_count * length) // (bar_count - 1), 1), MAX_GAP)
        )
        start = select_values(0, np.maximum(side - (bar_count - 1) * pitch - length, 0))
        bar, pixel = np.divmod(np.arange(bar_count * length), length)
        coordinates: Integers = np.minimum(start[:, None] + pitch[:, None] * bar + pixel, side - 1)
        return coordinates

    if inputs.ndim == 2:
        planes, pixels = (
            inputs[:, None],
            compute_coordinates(BAR_COUNT, BAR_LENGTH, inputs.shape[1]),
        )
    else:
        height, width = inputs.shape[2:]
        grid = (
            compute_coordinates(2, 1, height)[:, :, None] * width
            + compute_coordinates(2, BAR_LENGTH, width)[:, None]
        )
        planes, pixels = inputs.flatten(2), grid.reshape(len(inputs), BAR_COUNT * BAR_LENGTH)
    index = torch.from_numpy(pixels).to(inputs.device)[:, None].expand(-1, planes.shape[1], -1)
    return planes.scatter(2, index, value).view(inputs.shape)
