"""The fitted map from a round's statistics to each client's log-likelihood ratio."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ...arrays import Floats
from .features import FEATURE_SIGNALS, IS_STATISTIC, STATISTIC_NAMES, compute_features
from .measurement import Measurement
from .signals import SIGNAL_CLASSES

RULE_FILE = Path(__file__).with_name("decision_rule.json")


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """v · relu(W x + b) + c for the features x. `RULE_FILE` records the command that fitted it.

    Attributes:
        center, scale: Standardize each statistic.
        hidden_weights, hidden_biases, output_weights, output_bias: W, b, v and c.
        false_positive_rates: Ascending shares of honest updates.
        drifts: The CUSUM drifts at which no task exceeded half of those shares in cross-validation.
    """

    center: Floats
    scale: Floats
    hidden_weights: Floats
    hidden_biases: Floats
    output_weights: Floats
    output_bias: Floats
    false_positive_rates: Floats
    drifts: Floats

    def compute_features(self, measurement: Measurement) -> Floats:
        return compute_features(measurement, self.center, self.scale)

    def compute_ratios(self, features: Floats) -> Floats:
        """Return log(P(features | attacker) / P(features | honest)) for each row of `features`."""
        hidden = np.maximum(features @ self.hidden_weights.T + self.hidden_biases, 0)
        ratios: Floats = hidden @ self.output_weights + self.output_bias
        return ratios

    def compute_contributions(self, features: Floats) -> dict[str, Floats]:
        """Return, by signal code, how much the signal's typical values would lower each ratio."""
        ratios = self.compute_ratios(features)
        return {
            signal.code: ratios
            - self.compute_ratios(np.where(IS_STATISTIC & (index == FEATURE_SIGNALS), 0, features))
            for index, signal in enumerate(SIGNAL_CLASSES)
        }

    def get_drift(self, false_positive_rate: float) -> float:
        """Return the drift that omits at most `false_positive_rate` of the honest updates."""
        rates = np.log(self.false_positive_rates)
        return float(np.interp(np.log(false_positive_rate), rates, self.drifts))


@cache
def load_decision_rule(*, has_samples: bool) -> DecisionRule:
    """Read the coefficients for a server with or without samples from `RULE_FILE`."""
    data = json.loads(RULE_FILE.read_bytes())
    if data["statistics"] != STATISTIC_NAMES:
        raise RuntimeError(f"{RULE_FILE} is for other statistics: run {data['origin']['command']}")
    coefficients = data["with_samples" if has_samples else "without_samples"]
    return DecisionRule(**{name: np.array(value) for name, value in coefficients.items()})
