"""The epoch preparation and the backward pass, which both trainers share."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.tasks.classification import compute_cross_entropy
from fed_app.training.augmentation import Augmentation, augment_images
from fed_app.training.job import DataTransform, Loss

# Accumulates the gradients for a batch's inputs and labels, and returns its loss.
type BackwardPass = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PerturbedCrossEntropy:
    """The cross-entropy on `generate_examples(model, inputs, labels)`, a constant batch.

    Unlike an opaque loss function, it allows `build_fused_pass`.
    """

    generate_examples: Callable[[nn.Module, Tensor, Tensor], Tensor]

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        examples = self.generate_examples(model, inputs, labels)
        return functional.cross_entropy(model(examples), labels)


def prepare_epoch_samples(
    inputs: Tensor,
    labels: Tensor,
    rng: np.random.Generator,
    augmentation: Augmentation,
    transform: DataTransform | None,
) -> tuple[Tensor, Tensor]:
    """Return a shuffled copy of the shard, after `augmentation` and then `transform`."""
    order = torch.from_numpy(rng.permutation(len(labels))).to(labels.device)
    epoch = augment_images(inputs.index_select(0, order), augmentation, rng), labels[order]
    return epoch if transform is None else transform(*epoch, rng)


def compute_batch_sizes(sample_count: int, batch_size: int) -> list[int]:
    """Return an epoch's batch sizes. BatchNorm needs two samples, so a remainder of 1 is merged."""
    boundaries = range(batch_size, sample_count - (batch_size > 1), batch_size)
    return [end - start for start, end in pairwise([0, *boundaries, sample_count])]


def build_fused_pass(model: nn.Module, loss: Loss, shard: Tensor) -> BackwardPass | None:
    """Return a pass without autograd, if `model` has one for `loss` and the inputs `shard`."""
    if isinstance(loss, PerturbedCrossEntropy):
        backpropagate = build_fused_pass(model, compute_cross_entropy, shard)
        if backpropagate is None:
            return None
        return lambda inputs, labels: backpropagate(
            loss.generate_examples(model, inputs, labels), labels
        )
    get_fast_path = getattr(model, "get_cross_entropy_fast_path", None)
    return get_fast_path(shard) if get_fast_path and loss is compute_cross_entropy else None


def backpropagate_loss(
    model: nn.Module, loss: Loss, is_bfloat16: bool, inputs: Tensor, labels: Tensor
) -> Tensor:
    """Accumulate the gradients of `loss` on one batch, and return its value."""
    # Disable the autocast cache: weights cached under `no_grad` would receive no gradient.
    with torch.autocast(inputs.device.type, torch.bfloat16, is_bfloat16, cache_enabled=False):
        value = loss(model, inputs, labels)
    value.backward()
    return value.detach()
