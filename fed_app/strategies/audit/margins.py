"""Measures how far a model's outputs move toward a target, for both tasks."""

from collections.abc import Callable

import numpy as np

from ..arrays import Array, Floats, Indices, Mask
from ..detectors.layer_ad.samples import compute_log_odds
from ..probe import Backward, Predictor, Probe, compute_log_softmax
from ..probe_samples import select_samples

# It bounds the memory that a forward pass keeps for its backward pass.
BATCH_SIZE = 128


class Margins:
    """The margins of the model that `load_model` loads, on changed copies of `probe`'s samples.

    A classifier's margin is a class's log-odds, and a sample is switched if it is positive. With T
    regression targets, target t < T lowers output t and target T + t raises it. The margin is then
    in standard deviations of the labels, and a sample is switched if it gains more than 1.
    `units` is the standard deviation of each class's `clean` margins, or 1 in regression.
    """

    def __init__(self, probe: Probe, load_model: Callable[[], Predictor]) -> None:
        self._load_model = load_model
        self._is_regression = probe.task == "regression"
        model = load_model()
        batches = np.array_split(np.arange(len(probe.labels)), -(-len(probe.labels) // BATCH_SIZE))
        self.outputs = np.concatenate([model(select_samples(probe.inputs, b))[0] for b in batches])
        if self._is_regression:
            deviations = probe.labels.reshape(len(probe.labels), -1).std(axis=0)
            self._directions = np.vstack([-np.diag(1 / deviations), np.diag(1 / deviations)])
        self.clean = self._to_margins(self.outputs)  # Target × sample.
        self._thresholds = self.clean + 1 if self._is_regression else np.zeros_like(self.clean)
        self.units = np.ones(len(self.clean)) if self._is_regression else self.clean.std(axis=1)

    def compute_gains(
        self, batch: Array, targets: Indices, rows: Indices
    ) -> tuple[Floats, Mask, Backward]:
        """Return the gain of each input in `batch` over the clean sample in `rows`.

        Also return which are switched, and a map from weights of the gains to input gradients.
        """
        outputs, backward = self._load_model()(batch)
        margins = self._to_margins(outputs)[targets, np.arange(len(batch))]

        def compute_input_gradient(weights: Array) -> Array:
            assert backward is not None
            gradient = weights[:, None] * self._differentiate_margins(outputs, targets)
            return backward(gradient.astype(outputs.dtype))

        is_switched = margins > self._thresholds[targets, rows]
        return margins - self.clean[targets, rows], is_switched, compute_input_gradient

    def _to_margins(self, outputs: Array) -> Floats:
        return self._directions @ outputs.T if self._is_regression else compute_log_odds(outputs)

    def _differentiate_margins(self, outputs: Array, targets: Indices) -> Array:
        if self._is_regression:
            return self._directions[targets]
        is_target = targets[:, None] == np.arange(outputs.shape[1])
        gradient: Array = is_target - np.exp(
            compute_log_softmax(np.where(is_target, -np.inf, outputs))
        )
        return gradient
