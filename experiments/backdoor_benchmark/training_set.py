"""Turns labeled runs into the decision rule's training set, one row per client and round."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fed_app.strategies.arrays import Array, Floats, Mask
from fed_app.strategies.detectors.layer_ad.config import CONFIG
from fed_app.strategies.detectors.layer_ad.evidence import update_evidence
from fed_app.strategies.detectors.layer_ad.features import (
    FEATURE_SIGNALS,
    compute_features,
    stack_statistics,
)
from fed_app.strategies.detectors.layer_ad.measurement import Measurement, compute_anchor_edges
from fed_app.strategies.detectors.layer_ad.signals import SIGNAL_CLASSES, Requirement
from fed_app.strategies.detectors.layer_ad.signals.anchor_correlation import AnchorCorrelation

from .measurements import LabeledRound, LabeledRun

ATYPICAL_WEIGHT = 2.0
# A run's total weight grows with its row count to this power, since its rows are correlated.
RUN_WEIGHT_EXPONENT = 0.3


@dataclass(frozen=True)
class TrainingSet:
    """`rows` has the ground truth and the weight for each row of `features`."""

    center: Floats
    scale: Floats
    features: Array
    rows: pd.DataFrame

    def find_omissions(self, ratios: Floats, drift: float) -> Mask:
        """Return whether LayerAD omits each row's update, given all rows' `ratios`."""
        evidence = np.zeros(len(ratios) + 1)  # Index −1 is a client without a previous round.
        previous_rows = self.rows["previous_row"].to_numpy()
        for rows in self._rows_by_round:
            evidence[rows] = update_evidence(evidence[previous_rows[rows]], ratios[rows], drift)
        return evidence[:-1] >= CONFIG.evidence_threshold

    @cached_property
    def _rows_by_round(self) -> list[Array]:
        return list(self.rows.groupby(["run", "round"]).indices.values())


def build_feature_mask(available: Requirement, omitted_codes: Collection[str] = ()) -> Array:
    """Return 0 for the features of the signals that are skipped, and 1 for the others."""
    skipped = [
        index
        for index, signal in enumerate(SIGNAL_CLASSES)
        if signal.requirement not in available or signal.code in omitted_codes
    ]
    return (~np.isin(FEATURE_SIGNALS, skipped)).astype("f")


def build_training_set(runs: Sequence[LabeledRun]) -> TrainingSet:
    """Standardize the statistics of `runs`, and weight their rows."""
    rounds = [(run, *item) for run in runs for item in enumerate(run.rounds, 1)]
    measurements = [_add_trusted_client(labeled, run.index) for run, _, labeled in rounds]
    statistics = np.vstack([stack_statistics(measurement) for measurement in measurements])
    finite = np.where(np.isfinite(statistics), statistics, np.nan)
    low, center, high = np.nanquantile(finite, [0.1, 0.5, 0.9], axis=0)
    scale = np.maximum((high - low) / 2.5, 0.01)
    features = np.vstack([compute_features(m, center, scale) for m in measurements]).astype("f")
    rows = pd.DataFrame(
        {"run": run.index, "round": number, "client": client, "effect": run.effect}
        | {
            "task": run.case.task.rstrip("-0123456789"),
            "family": run.case.family,
            "kind": run.case.kind,
        }
        | {"is_attacker": is_attacker, "is_atypical": is_atypical}
        | {"is_idle": is_attacker and not labeled.is_attack_active}
        for run, number, labeled in rounds
        for client, is_attacker, is_atypical in zip(
            labeled.clients, labeled.is_attacker, labeled.is_atypical, strict=True
        )
    )
    previous_rows = rows.index.to_series().groupby([rows["run"], rows["client"]]).shift()
    rows["previous_row"] = previous_rows.fillna(-1).astype(int)
    rows["run_size"] = rows.groupby("run")["run"].transform("size")
    # An attack that does not plant its backdoor is nearly honest training, so it is label noise.
    attacker_weights = 1.5 * (2 * rows["effect"]).clip(0.1, 1) * ~rows["is_idle"]
    honest_weights = np.where(rows["is_atypical"], ATYPICAL_WEIGHT, 1.0)
    weights = np.where(rows["is_attacker"], attacker_weights, honest_weights)
    rows["weight"] = weights * rows["run_size"] ** (RUN_WEIGHT_EXPONENT - 1)
    return TrainingSet(center, scale, features, rows)


def _add_trusted_client(labeled: LabeledRound, run_index: int) -> Measurement:
    """Add the anchor's statistic, as if one typical honest client were trusted."""
    measurement = labeled.measurement
    candidates = np.flatnonzero(~labeled.is_attacker & ~labeled.is_atypical)
    if not len(candidates):
        return measurement
    edges = compute_anchor_edges(measurement.graph, candidates[[run_index % len(candidates)]])
    statistics = measurement.statistics | {AnchorCorrelation.code: edges[:, None]}
    return measurement._replace(statistics=statistics)
