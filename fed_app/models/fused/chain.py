"""Runs a sequence of layers as one autograd operation, without repacking the batch per layer.

`ctx.needs_input_grad` does not reflect the `inputs` of `torch.autograd.grad`. The weights therefore
pass through a separate function, which autograd skips if only the input gradient is requested.
"""

from collections.abc import Callable, Sequence
from itertools import dropwhile, pairwise
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from fed_app.models.fused.packing import Floats, pack_rows, unpack_blocks
from fed_app.models.fused.passes import LayerPass

Layer = Callable[[Floats], LayerPass]


def run_chain(layers: Sequence[Layer], weights: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Apply `layers`, whose parameters are `weights`, to a float32 batch on the CPU."""
    passes: list[LayerPass] = []
    outputs: Tensor = _ChainFunction.apply(
        inputs, _WeightGradientFunction.apply(passes, *weights), layers, weights, passes
    )
    return outputs


def backpropagate_chain(
    layers: Sequence[Layer], weights: Sequence[Tensor], inputs: Tensor, labels: Tensor
) -> Tensor:
    """Run `cross_entropy(run_chain(...), labels).backward()` bit-identically. Return the loss.

    On a small batch, autograd's overhead would be a quarter of the step time.
    """
    passes = run_forward(layers, to_blocks(inputs))
    log_probabilities = to_batch(passes[-1].output, len(inputs)).log_softmax(1)
    loss = functional.nll_loss(log_probabilities, labels)
    loss_gradient = torch.zeros_like(log_probabilities).scatter_(
        1, labels.unsqueeze(1), -1 / len(labels)
    )
    logit_gradient = torch._log_softmax_backward_data(
        loss_gradient, log_probabilities, 1, inputs.dtype
    )
    run_backward(_skip_leading_weightless(passes), to_blocks(logit_gradient))
    for weight, gradient in zip(weights, _collect_weight_gradients(passes), strict=True):
        if weight.requires_grad:
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
    return loss


def run_forward(layers: Sequence[Layer], blocks: Floats) -> list[LayerPass]:
    """Return each layer's pass, for inputs in the block layout."""
    passes = []
    for layer in layers:
        passes.append(layer(blocks))
        blocks = passes[-1].output
    return passes


def run_backward(passes: Sequence[LayerPass], gradient: Floats) -> None:
    """Set the output gradient of each pass, given the last one's `gradient`."""
    passes[-1].set_output_gradient(gradient)
    for later, earlier in pairwise(reversed(passes)):
        earlier.set_output_gradient(later.compute_input_gradient())


def _skip_leading_weightless(passes: list[LayerPass]) -> list[LayerPass]:
    """Return the passes that the weight gradients depend on."""
    return list(dropwhile(lambda layer_pass: not layer_pass.has_weights, passes))


def _collect_weight_gradients(passes: list[LayerPass]) -> list[Tensor]:
    return [
        torch.from_numpy(array)
        for layer_pass in passes
        for array in layer_pass.compute_weight_gradients()
    ]


def to_blocks(batch: Tensor) -> Floats:
    """Return a copy of `batch` in the layout `(block, *sample shape, lane)`."""
    samples = np.ascontiguousarray(batch.numpy(force=True))
    blocks = pack_rows(samples.reshape(len(samples), -1))
    return blocks.reshape(len(blocks), *samples.shape[1:], -1)


def to_batch(blocks: Floats, count: int) -> Tensor:
    """Invert `to_blocks` for a batch of `count` samples."""
    shape = blocks.shape[1:-1]
    size = prod(shape)
    rows = unpack_blocks(blocks.reshape(len(blocks), size, -1))[:count, :size]
    return torch.from_numpy(np.ascontiguousarray(rows).reshape(count, *shape))


class _ChainFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        _link: Tensor,
        layers: Sequence[Layer],
        weights: Sequence[Tensor],
        passes: list[LayerPass],
    ) -> Tensor:
        ctx.passes = passes
        ctx.save_for_backward(*weights)
        passes += run_forward(layers, to_blocks(inputs))
        return to_batch(passes[-1].output, len(inputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Fused layers have no second derivative. In float64 they do.")
        ctx.saved_tensors  # noqa: B018 (raises if a weight has changed since the forward pass)
        input_gradient = None
        if ctx.needs_input_grad[0]:
            run_backward(ctx.passes, to_blocks(gradient))
            input_gradient = to_batch(ctx.passes[0].compute_input_gradient(), len(gradient))
        else:
            run_backward(_skip_leading_weightless(ctx.passes), to_blocks(gradient))
        return input_gradient, None, None, None, None


class _WeightGradientFunction(Function):
    @staticmethod
    def forward(ctx: Any, passes: list[LayerPass], *_weights: Tensor) -> Tensor:
        ctx.passes = passes
        ctx.set_materialize_grads(False)
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, *_collect_weight_gradients(ctx.passes)
