"""A round's draw of the server's samples, and every model's logits on them."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np

from ...arrays import Array, Floats, Indices, Mask, divide_or_zero
from ...probe import Backward, Predictor, Probe, compute_log_softmax
from ...probe_samples import Inputs, select_samples
from ...updates import Updates
from .config import CONFIG

_MAX_LOGIT = 1e12


class RoundSamples:
    """Evaluates the global model and the clients' models on a random subset of `probe`.

    A regression target y becomes two classes with the logits ±(y − mean) / standard deviation, so
    that every signal has one formula for both tasks.
    """

    def __init__(self, probe: Probe, updates: Updates, rng: np.random.Generator) -> None:
        self.probe, self._updates = probe, updates
        self.order = rng.permutation(len(probe.labels))
        self.all_labels: Indices = probe.labels
        if probe.task == "regression":
            targets = probe.labels.reshape(len(probe.labels), -1)
            self._center = targets.mean(axis=0)
            self._scale = divide_or_zero(1.0, targets.std(axis=0))
            self.all_labels = self._to_logits(targets).argmax(axis=1)
        rows = self.order[: CONFIG.sample_count]
        self.inputs, self.labels = select_samples(probe.inputs, rows), self.all_labels[rows]
        self.global_logits = self.load_global_model()(self.inputs)[0].astype(np.float64)
        self.classes = np.arange(self.global_logits.shape[1])
        self.is_member: Mask = self.labels == self.classes[:, None]  # Class × sample.
        self.global_log_odds = compute_log_odds(self.global_logits)

    def select_rows(self, rows: Indices) -> RoundSamples:
        """Return the same samples for the clients `rows`, with their known logits."""
        subset = copy(self)
        subset._updates, subset.logits = self._updates.select_rows(rows), self.logits[rows]
        for name in "log_odds", "raised_classes":
            vars(subset).pop(name, None)
        return subset

    def load_global_model(self) -> Predictor:
        """Load the global model. The result replaces the previously loaded model."""
        return self._to_classifier(self.probe.load_model(self._updates.layout.arrays))

    def load_client_model(self, row: int) -> Predictor:
        """Load the model of `row`. The result replaces the previously loaded model."""
        return self._to_classifier(self.probe.load_client_model(self._updates, row))

    def map_client_models(self, function: Callable[[int, Predictor], Array]) -> Floats:
        """Return the stacked results of `function(row, model)` for every client."""
        rows = range(len(self._updates))
        return np.array([function(row, self.load_client_model(row)) for row in rows], dtype=float)

    @cached_property
    def logits(self) -> Floats:
        """Client × sample × class."""
        logits = self.map_client_models(lambda _, model: model(self.inputs)[0])
        # An overflowed model must not make its side's mean logits NaN.
        return np.nan_to_num(logits).clip(-_MAX_LOGIT, _MAX_LOGIT)

    @cached_property
    def log_odds(self) -> Floats:
        """Client × class × sample."""
        return compute_log_odds(self.logits)

    @cached_property
    def raised_classes(self) -> Indices:
        """For each client, the class whose log-odds it raised most on other classes' samples."""
        changes = average_where(self.log_odds - self.global_log_odds, ~self.is_member)
        classes: Indices = np.nan_to_num(changes).argmax(axis=1)
        return classes

    def _to_logits(self, predictions: Array) -> Floats:
        scores = (predictions - self._center) * self._scale
        return np.hstack([-scores, scores])

    def _to_classifier(self, model: Predictor) -> Predictor:
        if self.probe.task != "regression":
            return model

        def predict_logits(batch: Inputs) -> tuple[Array, Backward | None]:
            predictions, backward = model(batch)

            def compute_input_gradient(gradient: Array) -> Array:
                assert backward is not None
                low, high = np.hsplit(gradient, 2)
                return backward(((high - low) * self._scale).astype(predictions.dtype))

            return self._to_logits(predictions), backward and compute_input_gradient

        return predict_logits


def compute_log_odds(logits: Array) -> Floats:
    """Map logits of shape (..., sample, class) to log(p / (1 − p)), as (..., class, sample)."""
    log_probabilities = compute_log_softmax(logits.astype(np.float64))
    is_top = np.arange(logits.shape[-1]) == logits.argmax(axis=-1)[..., None]
    # 1 − p underflows for the top class, so its complement is summed from the other classes.
    others = np.where(is_top, -np.inf, log_probabilities)
    complements = np.where(
        is_top, np.logaddexp.reduce(others, axis=-1, keepdims=True), np.log1p(-np.exp(others))
    )
    return np.swapaxes(log_probabilities - complements, -1, -2)


def center_logits(logits: Floats) -> Floats:
    """Return `logits` of shape (..., sample, class) without their mean over either axis."""
    centered: Floats = logits - logits.mean(axis=-2, keepdims=True)
    centered -= centered.mean(axis=-1, keepdims=True)
    return centered


def average_where(values: Floats, mask: Mask) -> Floats:
    """Return the mean over the last axis of the `values` in `mask`, or 0 if there are none."""
    return divide_or_zero(np.vecdot(values, mask), mask.sum(axis=-1))
