"""Kernels for a 3×3 convolution, ReLU and 2×2 max-pooling in one pass.

Images have shape `(block, channel, y, x, lane)`. One pooled output depends on a 4×4 patch of each
input channel, and its 2×2 pooling window is computed in registers. The forward pass stores three
lane masks for the backward pass: the maximum's row, its column, and whether it is positive.
"""

import numpy as np
from numba import float32, intp, uint16
from numpy.typing import NDArray

from fed_app.models.fused.arithmetic import (
    add_convolution,
    add_correlation,
    add_tiles,
    compare_greater,
    multiply_add,
    select_lanes,
    split_tile,
    stack_tiles,
    sum_lanes,
)
from fed_app.models.fused.compiling import LANES, compile_kernel
from fed_app.models.fused.packing import Floats
from fed_app.models.fused.tiles import (
    allocate_array,
    broadcast_scalars,
    clip_indices,
    load_tile,
    make_span,
    make_zero_tile,
    store_tile,
)

Masks = NDArray[np.uint16]

LOWER, RIGHT, POSITIVE = range(3)
PAIR, TAPS, PATCH = (0, 1), (0, 1, 2), (0, 1, 2, 3)
IMAGES, WEIGHT, MASKS = float32[:, :, :, :, ::1], float32[:, :, :, ::1], uint16[:, :, :, :, ::1]


@compile_kernel(IMAGES, WEIGHT, float32[::1], MASKS)
def compute_output(images: Floats, weight: Floats, bias: Floats, masks: Masks) -> Floats:
    """Return the pooled outputs, and fill `masks` of shape `(block, channel, y, x, 3)`."""
    # Asserting a 3×3 `weight` prevents out-of-bounds access and makes its strides constant.
    assert weight.shape[2] == 3 and weight.shape[3] == 3
    blocks, out_channel_count, height, width, _ = masks.shape
    pooled: Floats = allocate_array((blocks, out_channel_count, height, width, LANES))
    for block in range(blocks):
        for y in range(height):
            for first in range(0, out_channel_count, 2):
                # Two output channels give eight independent accumulators, which saturate the FMA
                # units.
                pair = clip_indices(make_span(first, 2), out_channel_count)
                for x in range(width):
                    sums = make_zero_tile((pair, PAIR, PAIR))
                    for in_channel in range(images.shape[1]):
                        patch = load_tile(
                            images, (block, in_channel, make_span(2 * y, 4), make_span(2 * x, 4))
                        )
                        kernels = broadcast_scalars(weight, (pair, in_channel, TAPS, TAPS))
                        sums = add_correlation(sums, patch, kernels)
                    for member in range(2):
                        channel = pair[member]
                        # A tie selects the first maximum, as in PyTorch.
                        top, bottom = split_tile(split_tile(sums)[member])
                        a, b = split_tile(top)
                        c, d = split_tile(bottom)
                        top_right, bottom_right = compare_greater(b, a), compare_greater(d, c)
                        top_max, bottom_max = (
                            select_lanes(top_right, b, a),
                            select_lanes(bottom_right, d, c),
                        )
                        lower = compare_greater(bottom_max, top_max)
                        maximum = add_tiles(select_lanes(lower, bottom_max, top_max), bias[channel])
                        positive = compare_greater(maximum, 0.0)
                        store_tile(
                            pooled, (block, channel, y, x), select_lanes(positive, maximum, 0.0)
                        )
                        right = lower & bottom_right | ~lower & top_right
                        masks[block, channel, y, x, LOWER] = lower
                        masks[block, channel, y, x, RIGHT] = right
                        masks[block, channel, y, x, POSITIVE] = positive
    return pooled


@compile_kernel(IMAGES, WEIGHT, MASKS, intp, intp)
def compute_input_gradient(
    gradient: Floats, weight: Floats, masks: Masks, height: int, width: int
) -> Floats:
    """Backpropagate `gradient` through each window's maximum to its 4×4 input patch."""
    assert weight.shape[2] == 3 and weight.shape[3] == 3
    blocks, in_channel_count = len(gradient), weight.shape[1]
    result: Floats = allocate_array((blocks, in_channel_count, height, width, LANES))
    for block in range(blocks):
        for in_channel in range(in_channel_count):
            for y in range(height):
                for x in range(width):
                    store_tile(result, (block, in_channel, y, x), 0.0)
            for y in range(gradient.shape[2]):
                for x in range(gradient.shape[3]):
                    sums = make_zero_tile((PATCH, PATCH))
                    for channel in range(gradient.shape[1]):
                        lower = masks[block, channel, y, x, LOWER]
                        right = masks[block, channel, y, x, RIGHT]
                        positive = masks[block, channel, y, x, POSITIVE]
                        value = select_lanes(
                            positive, load_tile(gradient, (block, channel, y, x)), 0.0
                        )
                        row = stack_tiles(
                            select_lanes(right, 0.0, value), select_lanes(right, value, 0.0)
                        )
                        window = stack_tiles(
                            select_lanes(lower, 0.0, row), select_lanes(lower, row, 0.0)
                        )
                        taps = broadcast_scalars(weight, (channel, in_channel, TAPS, TAPS))
                        sums = add_convolution(sums, window, taps)
                    patch = block, in_channel, make_span(2 * y, 4), make_span(2 * x, 4)
                    store_tile(result, patch, add_tiles(load_tile(result, patch), sums))
    return result


@compile_kernel(IMAGES, IMAGES, MASKS)
def compute_weight_gradients(
    gradient: Floats, images: Floats, masks: Masks
) -> tuple[Floats, Floats]:
    """Return the gradients with respect to the weight and the bias.

    Each lane gathers the 3×3 input patch at its pooling argmax: 9 multiplications instead of 36.
    """
    blocks, out_channel_count, height, width, _ = gradient.shape
    in_channel_count = images.shape[1]
    weight: Floats = allocate_array((out_channel_count, in_channel_count, 3, 3))
    bias: Floats = allocate_array((out_channel_count,))
    values = allocate_array((blocks, height, width, LANES))
    by_lane = allocate_array((3, 3, LANES))
    for channel in range(out_channel_count):
        total = make_zero_tile(())
        for block in range(blocks):
            for y in range(height):
                for x in range(width):
                    positive = masks[block, channel, y, x, POSITIVE]
                    value = select_lanes(positive, load_tile(gradient, (block, channel, y, x)), 0.0)
                    store_tile(values, (block, y, x), value)
                    total = add_tiles(total, value)
        bias[channel] = sum_lanes(total)
        for in_channel in range(in_channel_count):
            store_tile(by_lane, (TAPS, TAPS), 0.0)
            for block in range(blocks):
                # One kernel row at a time. Nine accumulators would spill to the stack, and a spill
                # that crosses a page boundary halves the speed.
                for i in range(3):
                    sums = load_tile(by_lane, (i, TAPS))
                    for y in range(height):
                        row = 2 * y + i
                        for x in range(width):
                            lower = masks[block, channel, y, x, LOWER]
                            right = masks[block, channel, y, x, RIGHT]
                            left_span, right_span = make_span(2 * x, 3), make_span(2 * x + 1, 3)
                            if_left = select_lanes(
                                lower,
                                load_tile(images, (block, in_channel, row + 1, left_span)),
                                load_tile(images, (block, in_channel, row, left_span)),
                            )
                            if_right = select_lanes(
                                lower,
                                load_tile(images, (block, in_channel, row + 1, right_span)),
                                load_tile(images, (block, in_channel, row, right_span)),
                            )
                            taps = select_lanes(right, if_right, if_left)
                            sums = multiply_add(taps, load_tile(values, (block, y, x)), sums)
                    store_tile(by_lane, (i, TAPS), sums)
            for i in range(3):
                for j in range(3):
                    weight[channel, in_channel, i, j] = sum_lanes(load_tile(by_lane, (i, j)))
    return weight, bias
