"""Autograd operations that replace stock layers in float32 training on the CPU.

The kernels have no bounds checks, so `sequential` validates the shapes first.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fed_app.models.fused import linear, sparse, winograd
from fed_app.models.fused.compiling import LANES
from fed_app.models.fused.packing import Floats

_G = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
# Maps a flattened 3×3 kernel w to Winograd's G w Gᵀ.
WEIGHT_TRANSFORM = torch.kron(_G, _G)


def _split_lanes(tensor: Tensor) -> Floats:
    """Return `tensor` in C order, with its last axis split into `(group, lane)`."""
    return tensor.detach().contiguous().numpy().reshape(*tensor.shape[:-1], -1, LANES)


class ConvReluPoolFunction(Function):
    """`max_pool2d(conv2d(inputs, weight, bias).relu(), 2)` for 3×3 kernels, in channels-last."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        count, channels, height, width = inputs.shape
        images = inputs.permute(0, 2, 3, 1).contiguous()
        taps = weight.reshape(-1, LANES, channels, 9).permute(3, 0, 2, 1).reshape(9, -1)
        pooled = torch.empty(count, height // 2 - 1, width // 2 - 1, len(weight))
        positions = torch.empty_like(pooled)
        winograd.compute_output(
            _split_lanes(images),
            (WEIGHT_TRANSFORM @ taps).view(4, 4, -1, channels, LANES).numpy(),
            _split_lanes(bias),
            _split_lanes(pooled.flatten(0, 2)),
            _split_lanes(positions.flatten(0, 2)),
        )
        ctx.save_for_backward(images, weight, positions)
        # `detach` hides that this is a view, which a following in-place layer could not modify.
        return pooled.permute(0, 3, 1, 2).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, positions = ctx.saved_tensors
        pooled = gradient.permute(0, 2, 3, 1).contiguous().numpy(), positions.numpy()
        input_gradient = None
        if ctx.needs_input_grad[0]:
            result = torch.zeros_like(images)
            taps = weight.unflatten(1, (-1, LANES)).permute(1, 0, 3, 4, 2).contiguous()
            sparse.add_input_gradient(*pooled, taps.detach().numpy(), _split_lanes(result))
            input_gradient = result.permute(0, 3, 1, 2)
        sums, bias = torch.zeros(len(weight), 3, 3, weight.shape[1]), torch.zeros(len(weight))
        rows = _split_lanes(images.flatten(2)), _split_lanes(sums.flatten(2))
        sparse.add_weight_gradients(*pooled, *rows, bias.numpy())
        return input_gradient, sums.permute(0, 3, 1, 2), bias


class LinearFunction(Function):
    """`linear(inputs, weight, bias)` for a matrix `inputs` with few rows.

    With `sgd_lr`, the backward pass takes an SGD step on `weight` instead of returning its
    gradient, which saves writing and reading a matrix of that size.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, sgd_lr: float | None
    ) -> Tensor:
        inputs, outputs = inputs.contiguous(), torch.empty(len(inputs), len(weight))
        linear.multiply_transposed(_split_lanes(inputs), _split_lanes(weight), outputs.numpy())
        ctx.save_for_backward(inputs, weight)
        ctx.sgd_lr = sgd_lr
        return outputs.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        input_gradient = _multiply_sparse(gradient, weight) if ctx.needs_input_grad[0] else None
        weight_gradient = None
        if ctx.needs_input_grad[1] and ctx.sgd_lr is None:
            weight_gradient = _multiply_sparse(gradient.T, inputs)
        elif ctx.needs_input_grad[1]:
            steps = (gradient.T * -ctx.sgd_lr).numpy()
            linear.multiply_sparse(steps, _split_lanes(inputs), _split_lanes(weight), True)
        return input_gradient, weight_gradient, gradient.sum(0), None


def _multiply_sparse(sparse_matrix: Tensor, matrix: Tensor) -> Tensor:
    result = torch.empty(len(sparse_matrix), matrix.shape[1])
    linear.multiply_sparse(sparse_matrix.numpy(), _split_lanes(matrix), _split_lanes(result), False)
    return result


def apply_dropout(inputs: Tensor, probability: float) -> Tensor:
    """Return `dropout(inputs, probability)`, seeded from PyTorch's generator. `probability` < 1.

    NumPy's generator is about ten times as fast as `bernoulli_`.
    """
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    bits = generator.random_raw((inputs.numel() + 1) // 2).view(np.uint32)[: inputs.numel()]
    is_kept = bits >= int(probability * (1 << 32))
    factors = torch.from_numpy(np.multiply(is_kept, 1 / (1 - probability), dtype=np.float32))
    # `empty_like` gives the dense strides in the order of `inputs`, for a vectorized product.
    return inputs * factors.as_strided(inputs.shape, torch.empty_like(inputs).stride())
