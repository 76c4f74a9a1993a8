"""Fine-tunes a model's arrays on the server, with the gradients of a `Probe`."""

from collections.abc import Mapping

import numpy as np

from .arrays import Array
from .probe import Probe, compute_log_softmax

BATCH_SIZE, MOMENTUM, MAX_GRADIENT_NORM = 32, 0.9, 2.0


class GradientDescent:
    """SGD with momentum and a clipped gradient norm. It replaces the entries of `model`."""

    def __init__(self, model: list[Array]) -> None:
        self._model = model
        self._velocities: dict[int, Array] = {}

    def apply_gradients(self, gradients: Mapping[int, Array], learning_rate: float) -> None:
        """Take one step, with `gradients` by array index."""
        norm = float(np.sqrt(sum(np.vdot(values, values) for values in gradients.values())))
        scale = MAX_GRADIENT_NORM / max(norm, MAX_GRADIENT_NORM)
        for layer, gradient in gradients.items():
            self._velocities[layer] = MOMENTUM * self._velocities.get(layer, 0) + scale * gradient
            self._model[layer] = self._model[layer] - learning_rate * self._velocities[layer]


def to_training_targets(probe: Probe, outputs: Array) -> Array:
    """Return the targets at which `probe.compute_weight_gradients` keeps these `outputs`."""
    return outputs if probe.task == "regression" else np.exp(compute_log_softmax(outputs))
