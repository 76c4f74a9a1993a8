"""Backward kernels that skip the zeros which max-pooling, ReLU and dropout leave in a gradient.

Images have the layout of `winograd`. The gradient of a pooled output and the `positions` of its
maxima have shape `(sample, y, x, channel)`. Nonzero entries are listed without a branch, which
would be unpredictable: each entry is written, and the count advances only past a nonzero one.
"""

import numpy as np
from numba import float32

from fed_app.models.fused.arithmetic import multiply_add
from fed_app.models.fused.compiling import compile_kernel
from fed_app.models.fused.packing import Floats
from fed_app.models.fused.tiles import (
    load_tile,
    make_span,
    store_tile,
)
from fed_app.models.fused.winograd import IMAGES, INACTIVE

POOLED = float32[:, :, :, ::1]
TAPS = (0, 1, 2)


@compile_kernel(POOLED, POOLED, IMAGES, IMAGES)
def add_input_gradient(gradient: Floats, positions: Floats, weight: Floats, result: Floats) -> None:
    """Add to the images `result`. `weight` has shape `(group, output channel, 3, 3, lane)`."""
    assert weight.shape[2] == 3 and weight.shape[3] == 3
    sample_count, height, width, channel_count = gradient.shape
    counts = np.empty(INACTIVE + 1, np.intp)
    channels = np.empty((INACTIVE + 1, channel_count), np.intp)
    for sample in range(sample_count):
        for y in range(height):
            for x in range(width):
                values = gradient[sample, y, x]
                for position in range(INACTIVE + 1):
                    counts[position] = 0
                for channel in range(channel_count):
                    position = int(positions[sample, y, x, channel])
                    channels[position, counts[position]] = channel
                    counts[position] += values[channel] != 0
                for position in range(INACTIVE):
                    rows = make_span(2 * y + position // 2, 3)
                    columns = make_span(2 * x + position % 2, 3)
                    for group in range(len(weight)):
                        sums = load_tile(result, (sample, rows, columns, group))
                        for entry in range(counts[position]):
                            source = channels[position, entry]
                            taps = load_tile(weight, (group, source, TAPS, TAPS))
                            sums = multiply_add(taps, values[source], sums)
                        store_tile(result, (sample, rows, columns, group), sums)


@compile_kernel(POOLED, POOLED, POOLED, POOLED, float32[::1])
def add_weight_gradients(
    gradient: Floats, positions: Floats, images: Floats, weight: Floats, bias: Floats
) -> None:
    """Add to `bias` and to `weight`.

    `images` has shape `(sample, y, x × group, lane)` and `weight` has shape `(output channel, 3,
    3 × group, lane)`, so the pixels of a kernel row are consecutive vectors in both.
    """
    sample_count, height, width, channel_count = gradient.shape
    row_length, group_count = images.shape[2], weight.shape[2] // 3
    values, offsets = np.empty(height * width, np.float32), np.empty(height * width, np.intp)
    for sample in range(sample_count):
        for channel in range(channel_count):
            count = 0
            for y in range(height):
                for x in range(width):
                    position = int(positions[sample, y, x, channel])
                    top, left = 2 * y + (position >> 1), 2 * x + (position & 1)
                    value = gradient[sample, y, x, channel]
                    values[count], offsets[count] = value, top * row_length + left * group_count
                    count += (value != 0) & (position != INACTIVE)
            total = np.float32(0)
            for entry in range(count):
                total += values[entry]
            bias[channel] += total
            for row in range(3):
                # Six vectors at a time, which needs an even `group_count`.
                for first in range(0, 3 * group_count, 6):
                    sums = load_tile(weight, (channel, row, make_span(first, 6)))
                    for entry in range(count):
                        # An offset runs past the end of `row` into the following rows.
                        pixels = load_tile(
                            images, (sample, row, make_span(offsets[entry] + first, 6))
                        )
                        sums = multiply_add(pixels, values[entry], sums)
                    store_tile(weight, (channel, row, make_span(first, 6)), sums)
