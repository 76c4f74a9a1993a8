"""Kernels for a large linear layer on a small batch. A matrix has shape `(row, group, lane)`."""

import numpy as np
from numba import boolean, float32

from fed_app.models.fused.arithmetic import add_outer_product, add_tiles, multiply_add, sum_lanes
from fed_app.models.fused.compiling import LANES, compile_kernel
from fed_app.models.fused.packing import Floats
from fed_app.models.fused.tiles import (
    allocate_array,
    clip_indices,
    load_tile,
    make_span,
    make_zero_tile,
    store_tile,
)

VECTORS = float32[:, :, ::1]


@compile_kernel(VECTORS, VECTORS, float32[:, ::1])
def multiply_transposed(inputs: Floats, weight: Floats, result: Floats) -> None:
    """Set `result[i, j]` to the dot product of `inputs[i]` and `weight[j]`."""
    by_lane = allocate_array((3, 4, LANES))
    for first_output in range(0, len(weight), 3):
        outputs = clip_indices(make_span(first_output, 3), len(weight))
        for first_sample in range(0, len(inputs), 4):
            samples = clip_indices(make_span(first_sample, 4), len(inputs))
            sums = make_zero_tile((outputs, samples))
            for group in range(weight.shape[1]):
                sums = add_outer_product(
                    sums, load_tile(weight, (outputs, group)), load_tile(inputs, (samples, group))
                )
            store_tile(by_lane, ((0, 1, 2), (0, 1, 2, 3)), sums)
            for j in range(3):
                for i in range(4):
                    result[samples[i], outputs[j]] = sum_lanes(load_tile(by_lane, (j, i)))


@compile_kernel(float32[:, :], VECTORS, VECTORS, boolean)
def multiply_sparse(scalars: Floats, rows: Floats, result: Floats, accumulate: bool) -> None:
    """Set `result[j]` to the sum over `i` of `scalars[j, i] * rows[i]`, or add that sum to it."""
    counts = np.empty(len(scalars), np.intp)
    sources, values = np.empty(scalars.shape, np.intp), np.empty(scalars.shape, np.float32)
    for j in range(len(scalars)):
        counts[j] = 0
        for i in range(len(rows)):
            sources[j, counts[j]], values[j, counts[j]] = i, scalars[j, i]
            counts[j] += scalars[j, i] != 0
    width = rows.shape[1]
    # Strips of 64 vectors keep `rows` in the cache, and are long enough for the prefetcher.
    for strip in range(0, width, 64):
        for j in range(len(scalars)):
            if accumulate and not counts[j]:
                continue
            for first in range(strip, min(strip + 64, width), 8):
                columns = clip_indices(make_span(first, 8), width)
                sums = make_zero_tile((columns,))
                for entry in range(counts[j]):
                    vectors = load_tile(rows, (sources[j, entry], columns))
                    sums = multiply_add(vectors, values[j, entry], sums)
                if accumulate:
                    sums = add_tiles(sums, load_tile(result, (j, columns)))
                store_tile(result, (j, columns), sums)
