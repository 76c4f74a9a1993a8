"""Arithmetic on tiles. Shapes broadcast as in NumPy, and a mask has one bit for each lane."""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fed_app.models.fused.compiling import LANES
from fed_app.models.fused.tiles import (
    VECTOR,
    Tile,
    define_intrinsic,
    register_intrinsic,
    shuffle_lanes,
)

BITS = ir.IntType(LANES)


def _broadcast_tile_types(*operands: Any) -> Tile:
    return Tile(np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands)))


def _map_vectors(operation: Any, *tiles: Any) -> Any:
    return np.frompyfunc(operation, len(tiles), 1)(*tiles)


def _multiply_add(builder: Any, first: Any, second: Any, total: Any) -> Any:
    signature = ir.FunctionType(VECTOR, [VECTOR] * 3)
    fused = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
    return _map_vectors(lambda *vectors: builder.call(fused, vectors), first, second, total)


@register_intrinsic
def add_tiles(_: Any, first: Any, second: Any) -> Any:
    """Return the elementwise sum `first + second`."""
    operands = first, second
    return define_intrinsic(
        _broadcast_tile_types(*operands),
        operands,
        lambda builder, *tiles: _map_vectors(builder.fadd, *tiles),
    )


@register_intrinsic
def subtract_tiles(_: Any, first: Any, second: Any) -> Any:
    """Return the elementwise difference `first - second`."""
    operands = first, second
    return define_intrinsic(
        _broadcast_tile_types(*operands),
        operands,
        lambda builder, *tiles: _map_vectors(builder.fsub, *tiles),
    )


@register_intrinsic
def multiply_add(_: Any, first: Any, second: Any, total: Any) -> Any:
    """Return `first * second + total`, elementwise."""
    return define_intrinsic(
        _broadcast_tile_types(first, second, total), (first, second, total), _multiply_add
    )


@register_intrinsic
def add_outer_product(_: Any, total: Any, column: Any, row: Any) -> Any:
    """Return the tile with elements `total[i, j] + column[i] * row[j]`."""

    def emit_instructions(builder: Any, total: Any, column: Any, row: Any) -> Any:
        # Iterating over `row` in the outer loop avoids register spills on AVX2.
        for j, entry in enumerate(row):
            total[:, j] = _multiply_add(builder, column, entry, total[:, j])
        return total

    return define_intrinsic(total, (total, column, row), emit_instructions)


@register_intrinsic
def add_correlation(_: Any, total: Any, patch: Any, kernels: Any) -> Any:
    """`total[k, y, x]` plus the sum over `i, j` of `patch[y + i, x + j] * kernels[k, i, j]`."""

    def emit_instructions(builder: Any, total: Any, patch: Any, kernels: Any) -> Any:
        _, height, width = total.shape
        for i, j in np.ndindex(kernels.shape[1:]):
            input_window = patch[i : i + height, j : j + width]
            total = _multiply_add(builder, input_window, kernels[:, i, j, None, None], total)
        return total

    return define_intrinsic(total, (total, patch, kernels), emit_instructions)


@register_intrinsic
def add_convolution(_: Any, total: Any, window: Any, kernel: Any) -> Any:
    """Return `total` with each `window[y, x] * kernel[i, j]` added at `[y + i, x + j]`."""

    def emit_instructions(builder: Any, total: Any, window: Any, kernel: Any) -> Any:
        height, width = window.shape
        for i, j in np.ndindex(kernel.shape):
            output_window = total[i : i + height, j : j + width]
            output_window[:] = _multiply_add(builder, window, kernel[i, j], output_window)
        return total

    return define_intrinsic(total, (total, window, kernel), emit_instructions)


@register_intrinsic
def compare_greater(_: Any, first: Any, second: Any) -> Any:
    """Return the mask of lanes where `first > second` or either is NaN, so ReLU propagates NaN."""

    def emit_instructions(builder: Any, first: Any, second: Any) -> Any:
        lanes = builder.fcmp_unordered(">", first.item(), second.item())
        return builder.zext(builder.bitcast(lanes, BITS), ir.IntType(16))

    return define_intrinsic(types.uint16, (first, second), emit_instructions)


@register_intrinsic
def select_lanes(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes of `mask`, and `if_false` in the others."""

    def emit_instructions(builder: Any, bits: Any, *tiles: Any) -> Any:
        lanes = builder.bitcast(builder.trunc(bits, BITS), ir.VectorType(ir.IntType(1), LANES))
        return _map_vectors(partial(builder.select, lanes), *tiles)

    return define_intrinsic(
        _broadcast_tile_types(if_true, if_false), (mask, if_true, if_false), emit_instructions
    )


@register_intrinsic
def split_tile(_: Any, tile: Any) -> Any:
    """Split `tile` along axis 0 into a tuple of tiles."""
    return define_intrinsic(
        types.UniTuple(Tile(tile.shape[1:]), tile.shape[0]), (tile,), lambda _, t: t
    )


@register_intrinsic
def stack_tiles(_: Any, first: Any, second: Any) -> Any:
    """Stack the tiles `first` and `second` along a new axis 0."""
    return define_intrinsic(
        Tile((2, *first.shape)), (first, second), lambda _, *tiles: np.stack(tiles)
    )


@register_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, by pairwise reduction."""

    def emit_instructions(builder: Any, tile: Any) -> Any:
        total = tile.item()
        for level in range(LANES.bit_length() - 1):
            paired_lanes = [lane ^ 1 << level for lane in range(LANES)]
            total = builder.fadd(total, shuffle_lanes(builder, total, total, paired_lanes))
        return builder.extract_element(total, ir.IntType(32)(0))

    return define_intrinsic(types.float32, (vector,), emit_instructions)


@register_intrinsic
def transpose_tile(_: Any, square: Any) -> Any:
    """Transpose `LANES` vectors: lane `j` of vector `i` becomes lane `i` of vector `j`."""
    half = LANES // 2
    interleaved = [lane + offset for lane in range(LANES) for offset in (0, LANES)]

    def emit_instructions(builder: Any, rows: Any) -> Any:
        for _ in range(LANES.bit_length() - 1):
            rows = [
                shuffle_lanes(builder, upper, lower, lanes)
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for lanes in (interleaved[:LANES], interleaved[LANES:])
            ]
        return rows

    return define_intrinsic(square, (square,), emit_instructions)
