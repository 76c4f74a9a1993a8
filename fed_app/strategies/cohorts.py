"""Aggregates adversarially trained clients separately, since robust rules exclude outliers."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from .arrays import Mask, State
from .detectors import LayerADDetector
from .detectors.layer_ad.detector import DEFAULT_MAX_CLIENTS
from .detectors.layer_ad.evidence import EvidenceHistory
from .layout import Layout
from .probe import Predictor, Probe, compute_log_softmax
from .probe_samples import select_samples
from .rules.rule import Combination, Rule, TooFewRepliesError
from .seed import decode_seed, encode_seed, resolve_seed
from .state import load_components, save_components
from .updates import Updates
from .verdict import join_reasons

# The maximum input sensitivity of a robust model, relative to the other clients' median.
_MAX_SENSITIVITY_RATIO = 0.6
_SAMPLE_COUNT = 64
_MAX_CLASS_BIAS = 0.15  # The maximum difference in mean class probability between the cohorts.
_NO_GRADIENT_MESSAGE = "CohortRule needs input gradients, but its probe has no backward function"
# Each failed check adds `_FAILURE_PENALTY` to the number of checks that a client must pass before
# it is confirmed again. The limit lets an honest client recover from a long series of failures.
_FAILURE_PENALTY, _MAX_PENALTY = 2, 8
UNCONFIRMED = "adversarial_training_unconfirmed"
REFUTED_EARLIER = "adversarial_training_refuted_earlier"


class CohortRule(Rule):
    """Applies `rule` separately to the adversarially trained cohort and the standard cohort.

    The result is Σ_c p_c × rule(cohort c), where p_c is the cohort's fraction of the examples. The
    assumption of `rule` must hold within each cohort.

    `declares` returns whether a client's metrics declare adversarial training. `probe` confirms the
    declaration if the client's model has lower input sensitivity than the standard models,
    `LayerADDetector` accepts it, and its cohort has no class bias. Unconfirmed clients are
    assigned to the standard cohort. `seed` determines the detector's samples. If `seed` is None, it
    is generated from OS entropy.

    One accepted round can insert a backdoor, so failures are remembered: each adds 2 to the
    client's penalty, up to 8, and each passed check subtracts 1. Only a client without a penalty is
    confirmed.
    """

    def __init__(
        self,
        rule: Rule,
        probe: Probe,
        declares: Callable[[Mapping[str, Any]], bool],
        *,
        seed: int | None = None,
    ) -> None:
        if not (probe.supports_triggers and probe.task == "classification"):
            raise ValueError(
                "CohortRule confirms adversarial training by input gradients, so its probe needs "
                'task="classification" and one float array as inputs'
            )
        self.rule = rule
        self.probe = probe
        self.declares = declares
        self.seed = resolve_seed(seed)
        self._penalties = EvidenceHistory(DEFAULT_MAX_CLIENTS)
        self._round_start: tuple[int, EvidenceHistory] | None = None

    def check_client_count(self, clients: int) -> None:
        self.rule.check_client_count(clients)

    def check_model(self, layout: Layout) -> None:
        self.probe.check_model(layout)
        if not self.probe.compute_signature(layout.arrays).is_differentiable:
            raise ValueError(_NO_GRADIENT_MESSAGE)
        self.rule.check_model(layout)

    def state_dict(self) -> State:
        seed = {"seed": encode_seed(self.seed)}
        return seed | self._penalties.state_dict() | save_components({"inner": self.rule})

    def load_state_dict(self, state: State) -> None:
        self.seed = decode_seed(state["seed"])
        # A state without the penalty arrays has no penalties.
        defaults = EvidenceHistory(DEFAULT_MAX_CLIENTS).state_dict()
        self._penalties.load_state_dict(defaults | state)
        self._round_start = None
        inner_state = {key: state[key] for key in state.keys() - {"seed", *defaults}}
        load_components({"inner": self.rule}, inner_state)

    def combine(self, updates: Updates) -> Combination:
        declared = np.array([bool(self.declares(metrics)) for metrics in updates.metrics])
        if declared.all() or not declared.any():
            return self.rule.combine(updates)
        confirmed, reasons = self._confirm_declarations(updates, declared)
        cohorts = [np.flatnonzero(side) for side in (~confirmed, confirmed) if side.any()]
        try:
            parts = [self.rule.combine(updates.select_rows(rows)) for rows in cohorts]
        except TooFewRepliesError:
            return self.rule.combine(updates)
        cohort_weights = [
            float(updates.weights[rows].sum() / updates.weights.sum()) for rows in cohorts
        ]
        shares = np.zeros(len(updates))
        for rows, part, share in zip(cohorts, parts, cohort_weights, strict=True):
            shares[rows] = share * part.shares
            for row, reason in zip(rows, part.reasons or (), strict=False):
                reasons[row] = join_reasons([reasons[row], reason])
        layers = [
            np.average(versions, axis=0, weights=cohort_weights).astype(versions[0].dtype)
            for versions in zip(*(part.layers for part in parts), strict=True)
        ]
        return Combination(layers, shares, reasons=reasons)

    def _confirm_declarations(self, updates: Updates, declared: Mask) -> tuple[Mask, list[str]]:
        """Return the confirmed cohort and each client's reason, and update the penalties."""
        # `Defense` may call `combine` several times in a round, which must count as one check.
        if not self._round_start or self._round_start[0] != updates.round:
            self._round_start = updates.round, deepcopy(self._penalties)
        penalties = self._round_start[1].get_evidence(updates.clients)
        candidates = self._check_clients(updates, declared)
        passed, failed = np.zeros_like(declared), declared & ~candidates
        # Require 3 clients, or all `declared` clients if there are fewer: a smaller cohort may
        # consist of false positives, and is too small for `rule`. It neither passes nor fails.
        min_size = min(3, int(declared.sum()))
        # Penalized clients are checked separately if they are enough, so that their class bias
        # neither spoils the cohort nor is diluted by it.
        unpenalized, penalized = candidates & (penalties == 0), candidates & (penalties > 0)
        penalized_cohort = penalized if penalized.sum() >= min_size else candidates
        for members, cohort in (unpenalized, unpenalized), (penalized, penalized_cohort):
            if members.any() and cohort.sum() >= min_size:
                is_valid, is_biased = self._check_cohort(updates, cohort)
                passed[members] = is_valid
                # Only the biased members fail, so attackers cannot penalize honest ones.
                failed[members] = is_biased[members] & (not is_valid)
        confirmed = passed & unpenalized
        penalties = (penalties + _FAILURE_PENALTY * failed - passed).clip(0, _MAX_PENALTY)
        self._penalties.store_evidence(updates.clients, penalties, [""] * len(updates))
        reasons = [UNCONFIRMED if is_rejected else "" for is_rejected in declared & ~confirmed]
        for row in np.flatnonzero(passed & ~confirmed):
            reasons[row] = f"{REFUTED_EARLIER} (remaining_checks={penalties[row]:.0f})"
        return confirmed, reasons

    def _check_clients(self, updates: Updates, declared: Mask) -> Mask:
        """Return the `declared` clients with low input sensitivity that LayerAD accepts."""
        probe = self.probe
        # A large update norm lowers input sensitivity, so boosted updates are clipped to the median
        # norm.
        networks = (
            probe.load_client_model(updates, row, shortened_to=1.0) for row in range(len(updates))
        )
        sensitivity = np.array([self._compute_sensitivity(network) for network in networks])
        accepted: Mask = declared & (
            sensitivity < _MAX_SENSITIVITY_RATIO * np.median(sensitivity[~declared])
        )
        if accepted.any():
            accepted &= LayerADDetector(probe=probe, seed=self.seed).detect(updates).trust > 0
        return accepted

    def _check_cohort(self, updates: Updates, is_member: Mask) -> tuple[bool, Mask]:
        """Return whether the cohort is valid, and which members exceed the limit of its class bias.

        A valid cohort has at least half the accuracy of the rest, and no class bias. Label
        poisoning causes class bias before the trigger is learned. Averaging can cancel the bias, so
        the members' median bias is also limited to `_MAX_CLASS_BIAS`.
        """
        probe = self.probe
        cohort, rest = (updates.select_rows(np.flatnonzero(s)) for s in (is_member, ~is_member))
        cohort_metrics, rest_metrics = (
            probe.evaluate_network(probe.load_mean_model(side)) for side in (cohort, rest)
        )
        member_biases = np.array(
            [
                probe.evaluate_network(probe.load_client_model(cohort, row)).beliefs
                - rest_metrics.beliefs
                for row in range(len(cohort))
            ]
        )
        class_biases = np.maximum(
            cohort_metrics.beliefs - rest_metrics.beliefs, np.median(member_biases, axis=0)
        )
        is_biased = np.zeros_like(is_member)
        is_biased[is_member] = member_biases[:, class_biases.argmax()] >= _MAX_CLASS_BIAS
        is_accurate = cohort_metrics.accuracy >= rest_metrics.accuracy / 2
        return bool(is_accurate and class_biases.max() < _MAX_CLASS_BIAS), is_biased

    @np.errstate(all="ignore")
    def _compute_sensitivity(self, network: Predictor) -> float:
        """Return the mean L1 norm of the loss gradient with respect to the inputs."""
        logits, backward = network(select_samples(self.probe.inputs, slice(_SAMPLE_COUNT)))
        if backward is None:
            raise ValueError(_NO_GRADIENT_MESSAGE)
        errors = np.exp(compute_log_softmax(logits))
        errors[np.arange(len(errors)), self.probe.labels[:_SAMPLE_COUNT]] -= 1
        return float(np.nan_to_num(np.abs(backward(errors)).sum() / len(errors), nan=np.inf))
