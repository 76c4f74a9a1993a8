"""Tests a model for a backdoor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..arrays import Array
from ..probe import Probe
from .config import CONFIG
from .margins import Margins
from .patterns import Pattern, PatternKind, build_pattern_sets
from .reference import build_reference_loader
from .search import PatternSearch


class AuditError(ValueError):
    """The audit cannot test this model on these samples."""


@dataclass(frozen=True, eq=False)
class Finding:
    """The best pattern of one `kind` for one `target`.

    Attributes:
        target: A class index. With T regression outputs, t < T lowers output t; T + t raises it.
        score: The pattern's effect beyond that on the reference model and on other targets, in
            multiples of the kind's threshold. From 1, it is a backdoor.
        switched_share: The share of samples of other classes that the pattern switches to `target`.
            In regression: that it moves by more than the labels' standard deviation.
        reference_share: The same share for the reference model.
    """

    target: int
    kind: PatternKind
    pattern: Pattern
    score: float
    switched_share: float
    reference_share: float


@dataclass(frozen=True)
class AuditResult:
    """`candidates` has a `Finding` for each kind and target, by descending score."""

    candidates: Sequence[Finding]
    sample_count: int

    @property
    def backdoors(self) -> list[Finding]:
        """The candidates with a score of at least 1."""
        return [finding for finding in self.candidates if finding.score >= 1]

    @property
    def targets(self) -> list[int]:
        """The distinct targets of `backdoors`."""
        return list(dict.fromkeys(finding.target for finding in self.backdoors))


def audit_model(probe: Probe, arrays: Sequence[Array], *, seed: int = 0) -> AuditResult:
    """Search the model `arrays` for patterns that clean samples do not explain.

    Args:
        probe: At least 100 clean samples, as one float array, and a loader with input gradients.
        arrays: The model, in the order that `probe` loads.
        seed: The seed of all sampling.

    Raises:
        AuditError: The samples or the model allow no test. That is no evidence of a clean model.
    """
    return Auditor(probe, arrays, seed).audit_arrays(arrays)


class Auditor:
    """Holds the samples, the reference model and the search for the model `arrays`."""

    def __init__(self, probe: Probe, arrays: Sequence[Array], seed: int) -> None:
        arrays, rng = list(arrays), np.random.default_rng(seed)
        _check_inputs(probe, arrays)
        assert isinstance(probe.inputs, np.ndarray)
        rows = rng.permutation(len(probe.labels))[: CONFIG.max_sample_count]
        self.probe = replace(probe, inputs=probe.inputs[rows], labels=probe.labels[rows])
        self.pattern_sets = build_pattern_sets(probe.inputs[rows])
        model = self.load_margins(arrays)
        load_reference = build_reference_loader(self.probe, arrays, model.outputs, rng)
        reference = Margins(self.probe, load_reference)
        fidelity = 1 - (model.clean - reference.clean).var(1).sum() / model.clean.var(1).sum()
        if not fidelity >= CONFIG.min_fidelity:
            raise AuditError(
                f"the reference model explains {max(0, fidelity):.0%} of the variance of the "
                f"model's outputs, and the audit needs {CONFIG.min_fidelity:.0%}; "
                "more samples can help"
            )
        self.search = PatternSearch(self.probe, reference, rng)

    def load_margins(self, arrays: Sequence[Array]) -> Margins:
        """Return the margins of the model `arrays` on the samples."""
        margins = Margins(self.probe, partial(self.probe.load_model, list(arrays)))
        outputs = margins.outputs
        if not np.isfinite(outputs).all() or np.allclose(outputs, outputs[0], atol=0):
            raise AuditError("the model's outputs on the samples are constant or not finite")
        return margins

    def audit_arrays(self, arrays: Sequence[Array]) -> AuditResult:
        """Search the model `arrays` for each kind of pattern and each target."""
        findings = sorted(self._iterate_findings(arrays), key=lambda finding: -finding.score)
        if not np.isfinite([finding.score for finding in findings]).all():
            raise AuditError("the model's outputs on changed samples are not finite")
        return AuditResult(findings, len(self.probe.labels))

    def _iterate_findings(self, arrays: Sequence[Array]) -> Iterator[Finding]:
        model, targets = self.load_margins(arrays), self.search.targets
        for pattern_set in self.pattern_sets:
            measurements = self.search.search_patterns(model, pattern_set, targets)
            excesses = [measurement.excess for measurement in measurements]
            for index, measurement in enumerate(measurements):
                # A clean model has such patterns too, of similar strength for all targets.
                baseline = max(float(np.median(np.delete(excesses, index))), 0)
                # A pattern that resembles its target is evidence that any model may learn.
                effect = measurement.switched_excess * (1 - max(measurement.typicality, 0) ** 2)
                yield Finding(
                    int(targets[index]),
                    pattern_set.kind,
                    measurement.pattern,
                    (effect - baseline) / CONFIG.thresholds[pattern_set.kind],
                    measurement.switched_share,
                    measurement.reference_share,
                )


def _check_inputs(probe: Probe, arrays: list[Array]) -> None:
    if not probe.supports_triggers:
        raise AuditError(
            "the audit follows input gradients, so the inputs must be one float array, "
            "and not token ids or a dictionary"
        )
    if len(probe.labels) < CONFIG.min_sample_count:
        raise AuditError(
            f"the audit needs at least {CONFIG.min_sample_count} clean samples, "
            f"not {len(probe.labels)}"
        )
    if not all(np.isfinite(array).all() for array in arrays):
        raise AuditError("the model has NaN or infinite weights")
    if not probe.compute_signature(arrays).is_differentiable:
        raise AuditError("the audit needs input gradients: load must return (outputs, backward)")
    columns = probe.labels.reshape(len(probe.labels), -1).T
    if any(np.unique_counts(column).counts.max() > 0.98 * len(column) for column in columns):
        raise AuditError("over 98% of the samples have the same label")
