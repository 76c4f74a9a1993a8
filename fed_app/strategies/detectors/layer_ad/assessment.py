"""Applies the decision rule and the side tests to one measurement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...arrays import Floats, Indices, Mask
from .adversarial_trainers import skip_confounded_signals
from .config import CONFIG
from .decision_rule import DecisionRule
from .evidence import pool_ratios, update_evidence
from .measurement import Measurement
from .side_tests import find_protected_majority, find_refuted_side


class Assessment(NamedTuple):
    """Each client's features and new evidence."""

    features: Floats
    evidence: Floats
    test_causes: list[str]  # The start of a reason if a side test set the evidence, or "".

    def merge_subset(self, rows: Indices, subset: Assessment) -> None:
        """Take the entries of `subset`, which assesses the clients `rows`, with more evidence."""
        for index in np.flatnonzero(subset.evidence > self.evidence[rows]):
            row = int(rows[index])
            self.features[row], self.evidence[row] = subset.features[index], subset.evidence[index]
            self.test_causes[row] = subset.test_causes[index]


@dataclass(frozen=True)
class Assessor:
    """Accumulates the ratios of `rule`, with the drifts for `false_positive_rate`."""

    rule: DecisionRule
    false_positive_rate: float

    def assess_clients(
        self, measurement: Measurement, previous: Floats, is_trainer: Mask | None = None
    ) -> Assessment:
        """Add the pooled ratios to the `previous` evidence, and apply the side tests.

        `is_trainer` marks adversarial trainers among standard clients. They skip those tests, some
        signals and the pooling: they share a side with any group that opposes the standard updates.
        """
        if is_trainer is None:
            is_trainer = np.zeros(len(previous), dtype=bool)
        drift, side_drift = (
            self.rule.get_drift(factor * self.false_positive_rate)
            for factor in (1, CONFIG.side_rate_factor)
        )
        features = self._compute_features(measurement, is_trainer)
        own_ratios = self.rule.compute_ratios(features)
        pooled_ratios = pool_ratios(own_ratios, measurement.cut, drift - side_drift)
        ratios = np.where(is_trainer, own_ratios, pooled_ratios)
        ratios = np.where(find_protected_majority(measurement), ratios.clip(max=drift), ratios)
        evidence = update_evidence(previous, ratios, drift)
        refuted = find_refuted_side(measurement, ~is_trainer)
        # A test compares a side with the other, so it is void if that one consists of attackers.
        if not refuted or (evidence[~refuted.members] >= CONFIG.evidence_threshold).all():
            return Assessment(features, evidence, [""] * len(ratios))
        floor = refuted.members * (CONFIG.evidence_decay * previous + CONFIG.evidence_threshold)
        cause = f"{refuted.code} (significance={measurement.cut.significance:.1f}, "
        causes = np.where(floor > evidence, cause, "").tolist()
        return Assessment(features, np.maximum(evidence, floor), causes)

    def _compute_features(self, measurement: Measurement, is_trainer: Mask) -> Floats:
        features = self.rule.compute_features(measurement)
        if not is_trainer.any():
            return features
        # A trainer is not compared with the others in those signals, nor are they with a trainer.
        trainer_features, standard_features = (
            self.rule.compute_features(skip_confounded_signals(measurement, is_skipped))
            for is_skipped in (np.ones_like(is_trainer), is_trainer)
        )
        reduced = np.where(is_trainer[:, None], trainer_features, standard_features)
        # A skipped signal can be the one that lowers a ratio, so skipping must never raise one.
        is_lower = self.rule.compute_ratios(reduced) < self.rule.compute_ratios(features)
        return np.where(is_lower[:, None], reduced, features)
