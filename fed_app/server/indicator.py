"""BackdoorIndicator's `train_fn` for PyTorch models."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.strategies import IndicatorTask, IndicatorTrainer
from fed_app.strategies.arrays import Array
from fed_app.strategies.probe_samples import select_samples
from fed_app.training.optimizers import SGD
from fed_app.training.seeding import use_seed

BATCH_SIZE = 64
MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4
# The learning rate is multiplied by `DECAY_FACTOR` after each of `DECAY_EPOCHS`.
DECAY_EPOCHS = (10, 20, 30, 160, 200, 240, 280, 320, 360)
DECAY_FACTOR = 0.8
# Training stops after `PLATEAU_EPOCH_COUNT` consecutive loss changes below `PLATEAU_TOLERANCE`.
PLATEAU_EPOCH_COUNT = 10
PLATEAU_TOLERANCE = 1e-3


def build_indicator_trainer(
    model: nn.Module, *, array_names: Sequence[str] | None = None
) -> IndicatorTrainer:
    """Return a function that trains one copy of `model` on an `IndicatorTask` with SGD.

    Args:
        model: Returns logits or regression predictions, alone or under the key "logits".
        array_names: The `state_dict` keys of the exchanged arrays, in order. Default: all keys.
    """
    model = deepcopy(model)
    state = model.state_dict()
    if missing := [name for name in array_names or () if name not in state]:
        raise ValueError(f"array_names has {missing[0]!r}, which the model's state_dict lacks")
    tensors = [state[name] for name in array_names or state]

    def train_indicator(arrays: list[Array], task: IndicatorTask) -> list[Array]:
        if len(arrays) != len(tensors):
            raise ValueError(
                f"got {len(arrays)} arrays, but the indicator's model expects {len(tensors)}: "
                "list their state_dict keys in array_names"
            )
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.copy_(torch.tensor(array))
        with use_seed(task.seed, tensors[0].device):
            _train_model(model.train(), task)
        return [np.array(tensor.cpu().numpy(), order="C") for tensor in tensors]

    return train_indicator


def _train_model(model: nn.Module, task: IndicatorTask) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    values = [weight.detach() for weight in weights]
    initial_values = [value.clone() for value in values]
    optimizer = SGD(model, task.learning_rate, WEIGHT_DECAY, MOMENTUM)
    random, sample_count = np.random.default_rng(task.seed), len(task.labels)

    def run_step(indices: Array) -> Tensor:
        loss = _compute_loss(model, task, indices, values[0])
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        offsets = torch._foreach_sub(values, initial_values)
        distance = torch.stack(torch._foreach_norm(offsets)).norm()
        # The gradient of ‖w − initial w‖ is the offset's direction, or 0 for no offset.
        torch._foreach_mul_(offsets, task.distance_weight / distance.clamp(min=1e-12))
        torch._foreach_add_(offsets, gradients)
        for weight, gradient in zip(weights, offsets, strict=True):
            weight.grad = gradient
        optimizer.apply_gradients()
        total: Tensor = loss.detach() + task.distance_weight * distance
        return total

    previous_loss, plateau_length = math.inf, 0
    for epoch in range(1, task.epochs + 1):
        # Near-equal batch sizes avoid a last batch that is too small for BatchNorm.
        batches = np.array_split(
            random.permutation(sample_count), max(sample_count // BATCH_SIZE, 1)
        )
        loss = float(torch.stack(list(map(run_step, batches))).mean())
        plateau_length = plateau_length + 1 if abs(loss - previous_loss) < PLATEAU_TOLERANCE else 0
        if plateau_length == PLATEAU_EPOCH_COUNT or not math.isfinite(loss):
            return
        previous_loss = loss
        if epoch in DECAY_EPOCHS:
            optimizer.lr *= DECAY_FACTOR


def _compute_loss(model: nn.Module, task: IndicatorTask, indices: Array, weight: Tensor) -> Tensor:
    """Return the loss of the samples `indices`, on the device and in the dtype of `weight`."""

    def to_tensor(array: Array) -> Tensor:
        dtype = weight.dtype if array.dtype.kind == "f" else None
        return torch.as_tensor(array, dtype=dtype, device=weight.device)

    batch, labels = select_samples(task.inputs, indices), to_tensor(task.labels[indices])
    if isinstance(batch, Mapping):
        output = model(**{name: to_tensor(array) for name, array in batch.items()})
    else:
        output = model(to_tensor(batch))
    outputs = (output["logits"] if isinstance(output, Mapping) else output).reshape(len(labels), -1)
    if labels.is_floating_point():
        return functional.huber_loss(outputs, labels)
    if outputs.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], labels.to(outputs.dtype))
    return functional.cross_entropy(outputs, labels)
