"""A trigger optimized against the global model: A3FL (Zhang et al., NeurIPS 2023)."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.attacks.bar_patterns import Trigger
from fed_app.attacks.options import check_integer, check_number
from fed_app.attacks.triggers import TriggerContext
from fed_app.tasks.classification import compute_cross_entropy
from fed_app.tasks.regression import compute_huber_loss
from fed_app.training.job import Loss
from fed_app.training.trainer import train_model

INITIAL_VALUE = 0.5


@dataclass(frozen=True, eq=False)
class PatchOptimizer:
    """A `side` × `side` patch, or 2 × `side` features, and its optimization.

    Attributes:
        steps: The sign-gradient steps of one optimization, each of size `step_size`.
        unlearning_weight: λ in the objective loss(model) + λ × cos(model, copy) × loss(copy), where
            the copy is trained to unlearn the patch.
        unlearning_interval: The number of steps after which the copy is trained again.
    """

    context: TriggerContext
    side: int = 5
    steps: int = 200
    step_size: float = 0.01
    unlearning_weight: float = 0.01
    unlearning_interval: int = 10

    def __post_init__(self) -> None:
        for name in "side", "steps", "unlearning_interval":
            check_integer(name, getattr(self, name))
        check_number("step_size", self.step_size, 1)
        check_number("unlearning_weight", self.unlearning_weight)

    @cached_property
    def _mask(self) -> Tensor:
        mask = torch.zeros_like(self.context.samples[:1], dtype=torch.bool)
        if mask.ndim == 2:
            mask[:, : 2 * self.side] = True
        else:
            mask[..., 1 : self.side + 1, 1 : self.side + 1] = True
        return self.context.mirror_inputs(mask)

    def build_trigger(self) -> Trigger:
        """Stamp the patch of `context.state` or, without a state, one optimized from gray."""
        mask = self._mask
        patch = self.get_initial_patch() if self.context.state else self.optimize_patch()
        return lambda inputs, rng: torch.where(mask.to(inputs.device), patch.to(inputs), inputs)

    def get_initial_patch(self) -> Tensor:
        """Return the group's patch in `context.state`, or gray. It has the shape of one input."""
        context = self.context
        if not context.state:
            return torch.full(self._mask.shape, INITIAL_VALUE)
        patches = np.frombuffer(context.state, np.float32).reshape(-1, *self._mask.shape)
        return torch.tensor(patches[context.group])

    def optimize_patch(self) -> Tensor:
        """Return the patch after `steps` steps from `get_initial_patch()`, on the CPU."""
        context, model = self.context, deepcopy(self.context.model).eval().requires_grad_(False)
        device = next(model.parameters()).device
        samples, labels, mask, patch = (
            tensor.to(device)
            for tensor in (context.samples, context.labels, self._mask, self.get_initial_patch())
        )
        targets, compute_loss = context.map_labels(labels), _select_loss(context)
        weighted_models = [(1.0, model)]
        for step in range(self.steps):
            if self.unlearning_weight and step and step % self.unlearning_interval == 0:
                copy = _unlearn_trigger(context, torch.where(mask, patch, samples), labels)
                weight = self.unlearning_weight * compute_model_cosine(model, copy)
                weighted_models[1:] = [(weight, copy)]
            triggered = torch.where(mask, patch.requires_grad_(), samples)
            losses = [
                weight * compute_loss(each, triggered, targets) for weight, each in weighted_models
            ]
            (gradient,) = torch.autograd.grad(torch.stack(losses).sum(), patch)
            patch = (patch.detach() - self.step_size * gradient.sign()).clamp(0, 1)
        return patch.cpu()


# `wraps` gives the factory the signature against which the options are checked.
@wraps(PatchOptimizer, assigned=(), updated=())
def build_optimized_trigger(context: TriggerContext, **options: Any) -> Trigger:
    """Build the trigger of a `PatchOptimizer` with `options`."""
    return PatchOptimizer(context, **options).build_trigger()


def compute_model_cosine(first: nn.Module, second: nn.Module) -> float:
    """Return the mean cosine similarity of the models' weight matrices and kernels."""
    cosines = [
        functional.cosine_similarity(left.detach().flatten(), right.detach().flatten(), dim=0)
        for left, right in zip(first.parameters(), second.parameters(), strict=True)
        if left.ndim > 1
    ]
    return float(torch.stack(cosines).mean()) if cosines else 1.0


def _select_loss(context: TriggerContext) -> Loss:
    return compute_huber_loss if context.scenario.task == "regression" else compute_cross_entropy


def _unlearn_trigger(context: TriggerContext, triggered: Tensor, labels: Tensor) -> nn.Module:
    model = deepcopy(context.model)
    train_model(
        model,
        triggered,
        labels,
        epochs=5,
        batch_size=len(labels),
        lr=0.01,
        momentum=0.9,
        weight_decay=5e-4,
        precision="float32",
        seed=context.seed,
        loss=_select_loss(context),
    )
    return model.eval().requires_grad_(False)
