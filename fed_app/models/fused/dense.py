"""Kernels for a dense layer on `(block, feature, lane)`, the convolutions' output layout."""

from numba import boolean, float32, intp

from fed_app.models.fused.arithmetic import (
    add_outer_product,
    add_tiles,
    compare_greater,
    multiply_add,
    select_lanes,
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

BLOCKS, WEIGHT = float32[:, :, ::1], float32[:, :]


@compile_kernel(float32[:, :, :], float32[:, :], float32[:, :, :])
def multiply_matrices(vectors: Floats, scalars: Floats, result: Floats) -> None:
    """Set `result[b, j]` to the sum over `i` of `vectors[b, i] * scalars[i, j]`."""
    count, width = len(vectors), scalars.shape[1]
    # A tile of 2 × 6 accumulators and its operands fit in AVX2's 16 vector registers.
    for column in range(0, width, 6):
        columns = clip_indices(make_span(column, 6), width)
        for block in range(0, count - 1, 2):
            pair = make_span(block, 2)
            sums = make_zero_tile((pair, columns))
            for i in range(len(scalars)):
                sums = add_outer_product(
                    sums, load_tile(vectors, (pair, i)), broadcast_scalars(scalars, (i, columns))
                )
            store_tile(result, (pair, columns), sums)
    if count % 2:
        last = count - 1
        for column in range(0, width, 10):
            last_columns = clip_indices(make_span(column, 10), width)
            row = make_zero_tile((last_columns,))
            for i in range(len(scalars)):
                row = multiply_add(
                    load_tile(vectors, (last, i)),
                    broadcast_scalars(scalars, (i, last_columns)),
                    row,
                )
            store_tile(result, (last, last_columns), row)


@compile_kernel(BLOCKS, WEIGHT, float32[::1], boolean)
def compute_output(inputs: Floats, weight: Floats, bias: Floats, relu: bool) -> Floats:
    """Return the linear map of `inputs`, after ReLU if `relu` is set."""
    outputs: Floats = allocate_array((len(inputs), len(weight), LANES))
    multiply_matrices(inputs, weight.T, outputs)
    for block in range(len(outputs)):
        for feature in range(len(bias)):
            value = add_tiles(load_tile(outputs, (block, feature)), bias[feature])
            activation = select_lanes(compare_greater(value, 0.0), value, 0.0) if relu else value
            store_tile(outputs, (block, feature), activation)
    return outputs


@compile_kernel(BLOCKS, WEIGHT)
def compute_input_gradient(gradient: Floats, weight: Floats) -> Floats:
    """Backpropagate `gradient` through the linear map."""
    result: Floats = allocate_array((len(gradient), weight.shape[1], LANES))
    multiply_matrices(gradient, weight, result)
    return result


@compile_kernel(BLOCKS, BLOCKS)
def backpropagate_relu(gradient: Floats, outputs: Floats) -> None:
    """Zero `gradient` in place where `outputs` is not positive."""
    for block in range(len(outputs)):
        for feature in range(outputs.shape[1]):
            index = block, feature
            store_tile(
                gradient,
                index,
                select_lanes(
                    compare_greater(load_tile(outputs, index), 0.0), load_tile(gradient, index), 0.0
                ),
            )


@compile_kernel(intp, intp)
def allocate_blocks(rows: int, columns: int) -> Floats:
    """Return an uninitialized, aligned array of shape `(rows, columns, LANES)`."""
    vectors: Floats = allocate_array((rows, columns, LANES))
    return vectors


@compile_kernel(BLOCKS)
def compute_bias_gradient(gradient: Floats) -> Floats:
    """Sum `gradient` over the samples, for each feature."""
    bias: Floats = allocate_array((gradient.shape[1],))
    for feature in range(len(bias)):
        total = make_zero_tile(())
        for block in range(len(gradient)):
            total = add_tiles(total, load_tile(gradient, (block, feature)))
        bias[feature] = sum_lanes(total)
    return bias
