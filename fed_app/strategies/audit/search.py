"""Searches for patterns that switch the audited model, but not its reference."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, Indices, divide_or_zero
from ..detectors.layer_ad.trigger_bounds import compute_bounds
from ..probe import Probe
from .config import CONFIG
from .margins import Margins
from .patterns import Pattern, PatternSet

# The targets that share a batch. It bounds the memory for a model with many classes.
TARGETS_PER_BATCH = 10


class Measurement(NamedTuple):
    """A pattern's effects on samples that the search did not use.

    A sample's excess is the model's gain in margin beyond the reference's, in `Margins.units`.
    """

    pattern: Pattern
    typicality: float  # The correlation of the target with the samples along the pattern.
    excess: float  # The mean excess, with 0 for the samples that switch in the reference.
    switched_excess: float  # Likewise, also with 0 for those that do not switch in the model.
    switched_share: float
    reference_share: float


class PatternSearch:
    """Stochastic Frank-Wolfe ascent on the excess, for the `targets` that have other samples."""

    def __init__(self, probe: Probe, reference: Margins, rng: np.random.Generator) -> None:
        inputs = probe.inputs
        assert isinstance(inputs, np.ndarray)
        self._reference, self._rng = reference, rng
        self._shape, self._inputs = inputs.shape[1:], inputs.reshape(len(inputs), -1)
        target_count, is_regression = len(reference.clean), probe.task == "regression"
        labels = reference.clean.argmax(axis=0) if is_regression else probe.labels
        if is_regression:
            columns = probe.labels.reshape(len(labels), -1).T
            self._memberships = np.vstack([-1.0 * columns, columns])
        else:
            self._memberships = labels == np.arange(target_count)[:, None]
        self._bounds = np.array(compute_bounds(inputs, labels, target_count))
        others = [np.flatnonzero((labels != t) | is_regression) for t in range(target_count)]
        self.targets = np.flatnonzero([len(rows) > 1 for rows in others])
        self._test_rows = [rows[::3] for rows in others]
        self._search_rows = [np.setdiff1d(rows, rows[::3]) for rows in others]

    def search_patterns(
        self, model: Margins, pattern_set: PatternSet, targets: Indices
    ) -> list[Measurement]:
        """Return the best pattern of `pattern_set` for each of `targets`."""
        return [
            self._measure_pattern(model, pattern, target)
            for part in np.array_split(targets, -(-len(targets) // TARGETS_PER_BATCH))
            for target, pattern in zip(part, self._ascend(model, pattern_set, part), strict=True)
        ]

    def _ascend(self, model: Margins, pattern_set: PatternSet, targets: Indices) -> list[Pattern]:
        bounds = self._bounds[:, targets]

        def select_vertex(gradient: Array, relaxation: float) -> Array:
            return np.array(pattern_set.select_pattern(Pattern(*gradient, *bounds), relaxation))

        # On clean samples a trigger's ReLU units are inactive, so the search starts from noise.
        noise = self._rng.standard_normal((len(targets), self._inputs.shape[1]))
        current = select_vertex(np.array([noise * self._inputs.mean(axis=0), noise]), 1)
        velocity = np.zeros_like(current)
        for progress in np.linspace(0, 1, CONFIG.search_step_count + 1)[1:]:
            patterns = Pattern(*current[:, :, None], *bounds[:, :, None])
            velocity = velocity / 2 + self._compute_gradient(model, patterns, targets)
            vertex = select_vertex(velocity, max(1 - progress / 0.6, 0))
            current += CONFIG.step_size * np.clip(2.5 * (1 - progress), 0.3, 1) * (vertex - current)
        fields = np.broadcast_arrays(
            *pattern_set.round_pattern(Pattern(*current, *bounds)), *bounds
        )
        stacked = np.stack(fields, axis=1).reshape(len(targets), len(fields), *self._shape)
        return [Pattern(*arrays) for arrays in stacked.astype(self._inputs.dtype)]

    def _compute_gradient(self, model: Margins, patterns: Pattern, targets: Indices) -> Array:
        """Return the gradients of each target's excess for its scale and its offset."""
        size = CONFIG.search_batch_size
        rows = np.array([self._rng.choice(self._search_rows[t], size) for t in targets])
        inputs = self._inputs[rows]
        stamped, is_unclipped = patterns.stamp_with_mask(inputs)
        arguments = stamped.reshape(-1, *self._shape), targets.repeat(size), rows.ravel()
        gradient = model.compute_gains(*arguments)[2](np.ones(rows.size))
        gains, is_switched, backward = self._reference.compute_gains(*arguments)
        # A sample that switches in the reference is lost for the score, so it counts twice.
        gradient = gradient - backward((gains > 0) + is_switched.astype(float))
        gradient = gradient.reshape(inputs.shape) * is_unclipped
        return np.array([(gradient * inputs).sum(axis=1), gradient.sum(axis=1)])

    def _measure_pattern(self, model: Margins, pattern: Pattern, target: int) -> Measurement:
        rows = self._test_rows[target][: CONFIG.test_sample_count]
        stamped = pattern.stamp_inputs(self._inputs[rows].reshape(-1, *self._shape))
        arguments = stamped, np.full(len(rows), target), rows
        gains, is_switched, _ = model.compute_gains(*arguments)
        reference_gains, is_shared, _ = self._reference.compute_gains(*arguments)
        excess = divide_or_zero(gains - reference_gains.clip(0), model.units[target]) * ~is_shared
        values = excess, excess * is_switched, is_switched, is_shared
        typicality = self._compute_typicality(pattern, target)
        return Measurement(pattern, typicality, *np.mean(values, axis=1).tolist())

    def _compute_typicality(self, pattern: Pattern, target: int) -> float:
        mean = self._inputs.mean(axis=0)
        change = (pattern.scale.ravel() - 1) * mean + pattern.offset.ravel()
        covariance = np.cov(self._inputs @ change, self._memberships[target])
        return float(divide_or_zero(covariance[0, 1], np.sqrt(covariance.diagonal().prod())))
