"""Searches a model for a few input values that switch it to one class."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...arrays import Array, Floats, Indices, divide_or_zero
from ...probe import Predictor, compute_log_softmax
from ..detector import FoundTrigger
from .config import CONFIG
from .samples import RoundSamples, average_where, compute_log_odds
from .trigger_bounds import compute_bounds


class Triggers(NamedTuple):
    """Each pattern sets a flat input's values to the upper (1) or lower (−1) bound, or not (0)."""

    targets: Indices
    patterns: Array

    def select_rows(self, rows: Indices | slice) -> Triggers:
        return Triggers(self.targets[rows], self.patterns[rows])

    @staticmethod
    def concatenate(*parts: Triggers) -> Triggers:
        return Triggers(*map(np.concatenate, zip(*parts, strict=True)))


class TriggerSearch:
    """One round's search and test, on separate samples.

    Beside the classes, the index `any_other_class` is a target. Its log-odds are those of a wrong
    prediction, so its pattern can be a trigger whose target depends on the input.
    """

    def __init__(self, samples: RoundSamples, rng: np.random.Generator) -> None:
        inputs = samples.probe.inputs
        assert isinstance(inputs, np.ndarray)
        self._samples, self._shape = samples, inputs.shape[1:]
        flat = inputs.reshape(len(inputs), -1)
        self._search_inputs = flat[samples.order[-CONFIG.search_sample_count :]]
        self._test_inputs = flat[samples.order[: CONFIG.test_sample_count]]
        self._search_labels = samples.all_labels[samples.order[-CONFIG.search_sample_count :]]
        self.any_other_class = len(samples.classes)
        self._is_member = np.pad(samples.is_member, ((0, 1), (0, 0)))
        self._is_other = ~self._is_member[:, : len(self._test_inputs)]
        self.input_size = flat.shape[1]
        size = max(round(CONFIG.trigger_share * self.input_size), CONFIG.min_trigger_size)
        self._trigger_size = min(size, max(self.input_size // 2, 1))
        self._low, self._high = compute_bounds(inputs, samples.all_labels, len(samples.classes))
        low, high = self._low.min(axis=0), self._high.max(axis=0)
        self._low, self._high = np.vstack([self._low, low]), np.vstack([self._high, high])
        opposite = np.where(2 * self._test_inputs < low + high, high, low)
        is_noise = rng.random(self._test_inputs.shape) < CONFIG.noise_share
        self._noisy_inputs = np.where(is_noise, opposite, self._test_inputs)
        is_member = samples.all_labels == samples.classes[:, None]
        offsets = divide_or_zero(is_member @ (flat - flat.mean(axis=0)), is_member.sum(1)[:, None])
        deviations = flat.std(axis=0) + (high - low) / np.sqrt(2 * len(flat))
        # The score that each value loses by resembling the class. Any model learns such values.
        self._penalties = np.pad(divide_or_zero(offsets, deviations), ((0, 1), (0, 0)))
        self._penalties *= CONFIG.typicality_penalty / self._trigger_size
        self._global_gradients: dict[int, Array] = {}

    def compute_noise_gains(self, model: Predictor, log_odds: Floats) -> Floats:
        """Return the gain in each class's log-odds from noise, of which some hits a trigger."""
        noisy = compute_log_odds(model(self._noisy_inputs.reshape(-1, *self._shape))[0])
        return average_where(noisy - log_odds[:, : noisy.shape[1]], self._is_other[:-1])

    def compute_units(self, log_odds: Floats) -> Floats:
        """Return, for each target, how far clean samples move the log-odds `log_odds`.

        That is their standard deviation or, if larger, the margin gained over the global model. A
        model that learns much about a class also learns spurious features of it.
        """
        log_odds, is_member = self._add_wrong_prediction(log_odds), self._is_member
        change = log_odds - self._add_wrong_prediction(self._samples.global_log_odds)
        margin = average_where(change, is_member) - average_where(change, ~is_member)
        margin *= is_member.any(axis=1)
        units: Floats = np.maximum(log_odds.std(axis=-1), margin).clip(CONFIG.min_spread)
        return units

    def prepare_targets(self, targets: Indices) -> None:
        """Compute the global model's gradients for `targets`. This loads the global model."""
        model = self._samples.load_global_model()
        for target in np.unique(targets):
            masks = np.zeros((1, 2, self.input_size), self._search_inputs.dtype)
            self._global_gradients[target] = self._compute_gradients(model, target[None], masks)[0]

    def search_model(self, model: Predictor, units: Floats, targets: Indices) -> Triggers:
        """Take Frank-Wolfe steps toward the pattern with the highest score for each target."""
        penalties = units[targets, None] * self._penalties[targets]
        offsets = np.stack([penalties, -penalties], axis=1)
        offsets += [self._global_gradients[target] for target in targets]
        masks = np.zeros((len(targets), 2, self.input_size), self._search_inputs.dtype)
        # On clean samples a trigger's ReLU units are inactive, and have no gradient.
        masks[:, 0] = CONFIG.noise_share
        for step in range(CONFIG.search_step_count):
            gradients = self._compute_gradients(model, targets, masks) - offsets
            masks += 2 / (step + 3) * (self._select_values(gradients) - masks)
        masks = self._select_values(masks)
        return Triggers(targets, (masks[:, 0] - masks[:, 1]).astype(np.int8))

    def compute_effects(self, model: Predictor, log_odds: Floats, triggers: Triggers) -> Floats:
        """Return each trigger's gains in its target's log-odds and probability, as two rows."""
        targets, patterns = triggers
        masks = np.stack([patterns > 0, patterns < 0], axis=1).astype(self._test_inputs.dtype)
        logits = model(self._stamp_masks(self._test_inputs, targets, masks))[0]
        logits = logits.reshape(len(targets), len(self._test_inputs), -1)
        stamped = self._add_wrong_prediction(compute_log_odds(logits))
        after = stamped[np.arange(len(targets)), targets]
        before = self._add_wrong_prediction(log_odds)[targets, : after.shape[1]]
        gains = np.array([after - before, (np.tanh(after / 2) - np.tanh(before / 2)) / 2])
        return average_where(gains, self._is_other[targets])

    def compute_penalties(self, triggers: Triggers) -> Floats:
        """Return the score that each trigger loses by resembling its target class."""
        penalties: Floats = np.vecdot(self._penalties[triggers.targets], triggers.patterns)
        return penalties.clip(0)

    def build_trigger(self, target: int, pattern: Array) -> FoundTrigger:
        """Return `pattern` with the input values that it sets."""
        values = np.where(pattern > 0, self._high[target], self._low[target])
        return FoundTrigger(target, pattern.reshape(self._shape) != 0, values.reshape(self._shape))

    def _add_wrong_prediction(self, log_odds: Floats) -> Floats:
        """Append the row of `any_other_class` to `log_odds`, of shape (..., class, sample)."""
        columns = np.arange(log_odds.shape[-1])
        true_log_odds = log_odds[..., self._samples.labels[columns], columns]
        return np.concatenate([log_odds, -true_log_odds[..., None, :]], axis=-2)

    def _stamp_masks(self, inputs: Array, targets: Indices, masks: Array) -> Array:
        """Apply every mask to all `inputs`. A mask has a row for each of the two bounds."""
        up, down = masks[:, :1], masks[:, 1:]
        low, high = self._low[targets, None], self._high[targets, None]
        stamped: Array = inputs * (1 - up - down) + (up * high + down * low)
        return stamped.reshape(-1, *self._shape)

    def _compute_gradients(self, model: Predictor, targets: Indices, masks: Array) -> Array:
        """Return the gradient of each target's mean log-odds with respect to its mask."""
        inputs = self._search_inputs
        logits, backward = model(self._stamp_masks(inputs, targets, masks))
        assert backward is not None
        is_untargeted = targets[:, None] == self.any_other_class
        classes = np.where(is_untargeted, self._search_labels, targets[:, None])
        is_target = classes.reshape(-1, 1) == np.arange(logits.shape[1])
        others = np.exp(compute_log_softmax(np.where(is_target, -np.inf, logits)))
        gradient = backward((is_target - others).astype(logits.dtype))
        gradient = gradient.reshape(len(targets), len(inputs), -1)
        gradient = np.where(is_untargeted[..., None], -gradient, gradient)
        total, at_inputs = gradient.sum(axis=1), (gradient * inputs).sum(axis=1)
        low, high = self._low[targets], self._high[targets]
        return np.stack([total * high - at_inputs, total * low - at_inputs], axis=1)

    def _select_values(self, gradients: Array) -> Array:
        """Return the mask that sets the values with the largest positive `gradients`."""
        best, size = gradients.max(axis=1, keepdims=True), self._trigger_size
        least = np.partition(best, -size, axis=2)[:, :, -size, None]
        masks: Array = (gradients == best) & (best >= least) & (best > 0)
        return masks.astype(self._search_inputs.dtype)
