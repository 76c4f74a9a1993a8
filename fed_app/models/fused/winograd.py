"""The forward kernel for a 3×3 convolution, ReLU and 2×2 max-pooling with many channels.

Images are channels-last, with shape `(sample, y, x, group, lane)`. A pooling window is one tile of
Winograd's F(2×2, 3×3) (Lavin and Gray, CVPR 2016), which takes 16 multiplications instead of 36:
Aᵀ[(G w Gᵀ) ⊙ (Bᵀ d B)]A, for the weights w and the 4×4 input patch d.
"""

from numba import float32, intp

from fed_app.models.fused.arithmetic import (
    add_tiles,
    compare_greater,
    multiply_add,
    select_lanes,
    split_tile,
    subtract_tiles,
)
from fed_app.models.fused.compiling import LANES, compile_kernel
from fed_app.models.fused.dense import allocate_blocks, multiply_matrices
from fed_app.models.fused.packing import Floats
from fed_app.models.fused.tiles import load_tile, make_span, store_tile

IMAGES = float32[:, :, :, :, ::1]
PATCH = (0, 1, 2, 3)
# The position of a window whose maximum is not positive. The others are 2 × row + column.
INACTIVE = 4
# Windows per matrix product: a multiple of its tile width, with operands that fit in the L2 cache.
CHUNK_SIZE = 42


@compile_kernel(IMAGES, intp, intp, IMAGES)
def _transform_patches(images: Floats, first: int, count: int, patches: Floats) -> None:
    """Write Bᵀ d B of `count` windows from index `first` to `patches[i, j, window, group]`."""
    height, width = images.shape[1] // 2 - 1, images.shape[2] // 2 - 1
    for window in range(count):
        sample, offset = divmod(first + window, height * width)
        y, x = divmod(offset, width)
        for group in range(images.shape[3]):
            a, b, c, d = split_tile(
                load_tile(images, (sample, make_span(2 * y, 4), make_span(2 * x, 4), group))
            )
            rows = subtract_tiles(a, c), add_tiles(b, c), subtract_tiles(c, b), subtract_tiles(b, d)
            for i in range(4):
                e, f, g, h = split_tile(rows[i])
                store_tile(patches, (i, 0, window, group), subtract_tiles(e, g))
                store_tile(patches, (i, 1, window, group), add_tiles(f, g))
                store_tile(patches, (i, 2, window, group), subtract_tiles(g, f))
                store_tile(patches, (i, 3, window, group), subtract_tiles(f, h))


@compile_kernel(IMAGES, float32[:, ::1], float32[:, :, ::1], float32[:, :, ::1])
def _pool_products(products: Floats, bias: Floats, pooled: Floats, positions: Floats) -> None:
    """Compute Aᵀ m A of `products[i, j, group, window]`, then the bias, ReLU and pooling."""
    for window in range(len(pooled)):
        for group in range(len(bias)):
            m0, m1, m2, m3 = split_tile(load_tile(products, (PATCH, PATCH, group, window)))
            t0, t1, t2, t3 = split_tile(add_tiles(add_tiles(m0, m1), m2))
            b0, b1, b2, b3 = split_tile(subtract_tiles(subtract_tiles(m1, m2), m3))
            a, b = add_tiles(add_tiles(t0, t1), t2), subtract_tiles(subtract_tiles(t1, t2), t3)
            c, d = add_tiles(add_tiles(b0, b1), b2), subtract_tiles(subtract_tiles(b1, b2), b3)
            top_right, bottom_right = compare_greater(b, a), compare_greater(d, c)
            top, bottom = select_lanes(top_right, b, a), select_lanes(bottom_right, d, c)
            lower = compare_greater(bottom, top)
            maximum = add_tiles(select_lanes(lower, bottom, top), load_tile(bias, (group,)))
            # The comparisons can drop a NaN, which adding 0 × the window's sum restores.
            maximum = multiply_add(add_tiles(add_tiles(a, b), add_tiles(c, d)), 0.0, maximum)
            positive = compare_greater(maximum, 0.0)
            position = select_lanes(
                lower, select_lanes(bottom_right, 3.0, 2.0), select_lanes(top_right, 1.0, 0.0)
            )
            store_tile(pooled, (window, group), select_lanes(positive, maximum, 0.0))
            store_tile(
                positions, (window, group), select_lanes(positive, position, float(INACTIVE))
            )


@compile_kernel(IMAGES, float32[:, :, :, :], IMAGES)
def _multiply_patches(weight: Floats, patches: Floats, products: Floats) -> None:
    """Sum `weight` ⊙ `patches[i, j, input channel, window]` over the input channels."""
    for i in range(4):
        for j in range(4):
            multiply_matrices(weight[i, j], patches[i, j], products[i, j])


def compute_output(
    images: Floats, weight: Floats, bias: Floats, pooled: Floats, positions: Floats
) -> None:
    """Fill `pooled` and the maxima's `positions`, both of shape `(window, group, lane)`.

    `weight` is G w Gᵀ, with shape `(4, 4, output group, input channel, lane)`.
    """
    patches, products = (
        allocate_blocks(16, rows * columns).reshape(4, 4, rows, columns, LANES)
        for rows, columns in [(CHUNK_SIZE, images.shape[3]), (len(bias), CHUNK_SIZE)]
    )
    by_channel = patches.reshape(4, 4, CHUNK_SIZE, -1).swapaxes(2, 3)
    for first in range(0, len(pooled), CHUNK_SIZE):
        count = min(CHUNK_SIZE, len(pooled) - first)
        _transform_patches(images, first, count, patches)
        _multiply_patches(weight, by_channel[..., :count], products)
        _pool_products(products, bias, pooled[first : first + count], positions[first:])
