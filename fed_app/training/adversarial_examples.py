"""Adversarial examples within an L∞ ball, for inputs in [0, 1]."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.models.modes import use_evaluation_mode
from fed_app.training.seeding import use_seed

BATCH_SIZE = 256


def run_pgd(
    model: nn.Module,
    inputs: Tensor,
    target: Tensor,
    *,
    eps: float,
    step: float,
    steps: int,
    logit_offsets: Tensor | None = None,
) -> Tensor:
    """Projected gradient ascent from a random start (Madry et al., ICLR 2018).

    It maximizes the cross-entropy against `target`, which holds labels or class probabilities.
    `logit_offsets` are added to the model's outputs.
    """
    low, high = (inputs - eps).clamp(min=0), (inputs + eps).clamp(max=1)
    examples = (inputs + torch.empty_like(inputs).uniform_(-eps, eps)).clamp(low, high)
    return _ascend_cross_entropy(model, examples, target, (low, high), step, steps, logit_offsets)


def run_fgsm(model: nn.Module, inputs: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Take one gradient sign step of size `eps` (Goodfellow et al., ICLR 2015)."""
    bounds = torch.zeros_like(inputs), torch.ones_like(inputs)
    return _ascend_cross_entropy(model, inputs, labels, bounds, eps, steps=1)


def _ascend_cross_entropy(
    model: nn.Module,
    examples: Tensor,
    target: Tensor,
    bounds: tuple[Tensor, Tensor],
    step: float,
    steps: int,
    logit_offsets: Tensor | None = None,
) -> Tensor:
    get_fast_path = getattr(model, "get_pgd_fast_path", None)
    if logit_offsets is None and get_fast_path and (run_steps := get_fast_path(examples)):
        return cast(Tensor, run_steps(examples, target, bounds, step, steps))
    with use_evaluation_mode(model):
        for _ in range(steps):
            signs = _compute_sign(model, examples, target, logit_offsets)
            examples = examples.add(signs, alpha=step).clamp_(*bounds)
    return examples


def compute_gradient_sign(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Return the sign of the cross-entropy's gradient at each input."""
    with use_evaluation_mode(model):
        return _compute_sign(model, inputs, labels, None)


@torch.enable_grad()
def _compute_sign(
    model: nn.Module, inputs: Tensor, target: Tensor, logit_offsets: Tensor | None
) -> Tensor:
    examples = inputs.detach().requires_grad_()
    logits = model(examples) if logit_offsets is None else model(examples) + logit_offsets
    (gradient,) = torch.autograd.grad(functional.cross_entropy(logits, target), examples)
    return gradient.sign()


def apply_in_batches(
    attack: Callable[[nn.Module, Tensor, Tensor], Tensor],
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    seed: int,
) -> Tensor:
    """Run `attack` on the model's device in batches of `BATCH_SIZE`, seeded with `seed`."""
    device = next(model.parameters()).device
    batches = zip(inputs.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True)
    with use_seed(seed, device):
        return torch.cat([attack(model, x.to(device), y.to(device)).cpu() for x, y in batches])


def draw_samples(inputs: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sample up to `count` inputs with a fixed seed, since `inputs` may be sorted by class."""
    indices = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:count]
    return inputs[indices], labels[indices]
