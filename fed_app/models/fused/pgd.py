"""Projected gradient ascent on a chain of fused layers, with all steps in the block layout."""

import math
from collections.abc import Sequence

from numba import float32
from torch import Tensor
from torch.nn import functional

from fed_app.models.fused.chain import Layer, run_backward, run_forward, to_batch, to_blocks
from fed_app.models.fused.compiling import LANES, compile_kernel
from fed_app.models.fused.dense import BLOCKS
from fed_app.models.fused.packing import Floats

VALUES = float32[::1]


def ascend_cross_entropy(
    layers: Sequence[Layer],
    start: Tensor,
    target: Tensor,
    bounds: tuple[Tensor, Tensor],
    step: float,
    steps: int,
) -> Tensor:
    """Take `steps` gradient sign steps from `start`, within the elementwise `bounds`.

    `target` holds labels or class probabilities. On a small batch, autograd and repacking would
    take most of each step's time.
    """
    examples = to_blocks(start)
    low, high = (to_blocks(bound).ravel() for bound in bounds)
    probabilities = None
    for _ in range(steps):
        passes = run_forward(layers, examples)
        logits = passes[-1].output
        if probabilities is None:
            probabilities = _pack_target(target, (len(start), logits.shape[1]))
        run_backward(passes, _compute_logit_gradient(logits, probabilities))
        gradient = passes[0].compute_input_gradient()
        _take_sign_step(examples.ravel(), gradient.ravel(), low, high, step)
    return to_batch(examples, len(start))


def _pack_target(target: Tensor, shape: tuple[int, int]) -> Floats:
    """Return `target` as probabilities. The kernels have no bounds checks, so check `shape`."""
    if not target.is_floating_point():
        target = functional.one_hot(target, shape[1])
    if target.shape != shape:
        raise ValueError(f"Expected a target for {shape} logits, not {tuple(target.shape)}")
    return to_blocks(target.float())


@compile_kernel(BLOCKS, BLOCKS)
def _compute_logit_gradient(logits: Floats, probabilities: Floats) -> Floats:
    """Return softmax(`logits`) − `probabilities`, the gradient of the summed cross-entropy."""
    gradient = logits.copy()
    for block in range(len(logits)):
        for lane in range(LANES):
            sample = gradient[block, :, lane]
            maximum, total = sample.max(), float32(0)
            for index in range(len(sample)):
                sample[index] = math.exp(sample[index] - maximum)
                total += sample[index]
            for index in range(len(sample)):
                sample[index] = sample[index] / total - probabilities[block, index, lane]
    return gradient


@compile_kernel(VALUES, VALUES, VALUES, VALUES, float32)
def _take_sign_step(
    examples: Floats, gradient: Floats, low: Floats, high: Floats, step: float
) -> None:
    """Add `step` × sign(`gradient`) to `examples` in place, and clip it to `low` and `high`."""
    for index in range(len(examples)):
        sign = float32(gradient[index] > 0) - float32(gradient[index] < 0)
        examples[index] = min(max(examples[index] + step * sign, low[index]), high[index])
