"""A defense: an optional detector followed by an aggregation rule."""

from dataclasses import replace

import numpy as np

from .arrays import State
from .count_confirmation import confirm_bounds
from .detectors import Detection, Detector
from .layout import Layout
from .repair import repair_model
from .rollback import Rollback
from .rules import Combination, MeanRule, Rule
from .rules.rule import TooFewRepliesError
from .state import Components, load_components, save_components
from .updates import Updates
from .verdict import Mode, Verdict
from .verdict_building import build_verdict, merge_monitored

IDENTICAL_NOTE = (
    "every reply is identical, as under secure aggregation, so outlier detection is impossible"
)
MIN_REPLY_COUNT = 3
_UNCHANGED_NOTE = "so the model is unchanged"


class Defense:
    """Maps a round's `Updates` to a `Verdict`.

    Args:
        detector: Assigns each client a trust score. Default: 1 for all clients.
        rule: Aggregates the updates with positive trust. Default: `MeanRule`.
        rollback: Removes the earlier contributions of newly excluded clients.
        repair: Whether to audit the new model for the detector's triggers, and unlearn them.

    Attributes:
        mode: In "monitor" mode the model is the weighted mean of all updates, and each client's
            `if_enforced` holds the decision. A strategy's `set_mode` sets it.
        blocked_clients: The clients whose replies the strategy ignores, and whose earlier
            contributions `rollback` removes. A strategy's `block_client` adds to it.
    """

    mode: Mode = "enforce"
    blocked_clients: frozenset[str] = frozenset()

    def __init__(
        self,
        detector: Detector | None = None,
        rule: Rule | None = None,
        *,
        rollback: Rollback | None = None,
        repair: bool = False,
    ) -> None:
        self.detector = detector
        self.rule = rule or MeanRule()
        self.rollback = rollback
        self.repair = repair

    def __call__(self, updates: Updates) -> Verdict:
        """Return the verdict for one round of `updates`."""
        return self.decide_round(updates)[0]

    def check_model(self, layout: Layout) -> None:
        """Raise `ValueError` if the detector or the rule does not support the model `layout`."""
        if self.detector:
            self.detector.check_model(layout)
        self.rule.check_model(layout)

    def decide_round(self, updates: Updates) -> tuple[Verdict, Updates]:
        """Return the verdict, and `updates` with the counts and bounds from `confirm_bounds`."""
        if not len(updates):
            note = f"no valid reply, {_UNCHANGED_NOTE}"
            verdict = Verdict(updates.round, updates.layout.arrays, (), note=note, mode=self.mode)
            return verdict, updates
        identical = _are_all_identical(updates)
        detection = self._run_detector(updates, identical)
        confirmed = updates
        if self.detector and self.detector.probe:
            confirmed = confirm_bounds(updates, detection.trust, self.rule, self.detector.probe)
        if self.mode == "enforce":
            return self._aggregate_updates(confirmed, detection, identical), confirmed
        # The detector and the rule, without the rollback and the repair.
        enforced = Defense(rule=self.rule)._aggregate_updates(confirmed, detection, identical)
        return merge_monitored(self._monitor_updates(updates, detection), enforced), updates

    def _monitor_updates(self, updates: Updates, detection: Detection) -> Verdict:
        """Return the verdict of the plain mean, store its contributions, and audit its model."""
        mean, note = MeanRule().combine(updates), ""
        if self.rollback:
            self.rollback.record_mean(updates, detection, mean)
        if self.repair and detection.triggers and self.detector and (probe := self.detector.probe):
            # Without weight gradients, `repair_model` only reports a backdoor.
            auditing_probe = replace(probe, compute_weight_gradients=None)
            note = repair_model(auditing_probe, detection.triggers, mean, updates)[1]
        return build_verdict(updates, Detection(np.ones(len(updates))), (updates, mean), note)

    def _aggregate_updates(
        self, updates: Updates, detection: Detection, identical: bool
    ) -> Verdict:
        rows = np.flatnonzero(detection.trust)
        kept = updates.select_rows(rows, detection.trust[rows])
        if not len(kept):
            return build_verdict(
                updates, detection, None, f"every client was excluded, {_UNCHANGED_NOTE}"
            )
        try:
            combination = self.rule.combine(kept)
        except TooFewRepliesError as error:
            note = f"{error}, {_UNCHANGED_NOTE}" + (f"; {IDENTICAL_NOTE}" if identical else "")
            return build_verdict(updates, detection, None, note)
        if self.rollback:
            detection, combination = self.rollback.apply_rollback(
                updates, detection, combination, self.blocked_clients
            )
        note = detection.note
        if self.repair and self.detector and (probe := self.detector.probe):
            combination, audit_note = repair_model(probe, detection.triggers, combination, kept)
            note = "; ".join(filter(None, [note, audit_note]))
        if not note and len(updates) < MIN_REPLY_COUNT:
            note = f"reply_count={len(updates)} is below the minimum of {MIN_REPLY_COUNT}"
        if identical:
            note = IDENTICAL_NOTE
            # With identical updates, a share of 0 is only a tie-break.
            if not combination.shares.all():
                combination = Combination(combination.layers, np.full(len(kept), 1 / len(kept)))
        return build_verdict(updates, detection, (kept, combination), note)

    def _run_detector(self, updates: Updates, identical: bool) -> Detection:
        if not self.detector or (identical and self.detector.needs_distinct_updates):
            return Detection(np.ones(len(updates)))
        detection = self.detector.detect(updates)
        trust = detection.trust
        if trust.shape != (len(updates),) or not ((trust >= 0) & np.isfinite(trust)).all():
            raise ValueError("Detection.trust must hold one finite value of at least 0 per client")
        return detection

    def finish(self) -> None:
        """Delete the state that could reveal client data. Call this after the last round."""
        if self.rollback:
            self.rollback.clear_state()
        if self.detector:
            self.detector.finish()

    @property
    def components(self) -> Components:
        """The detector, the rule and the rollback, by their prefix in the saved state."""
        return {"detector": self.detector, "rule": self.rule, "rollback": self.rollback}

    def state_dict(self) -> State:
        """Return the state of all components."""
        return save_components(self.components)

    def load_state_dict(self, state: State) -> None:
        """Restore all components from a result of `state_dict`."""
        load_components(self.components, state)


def _are_all_identical(updates: Updates) -> bool:
    first, *others = updates.models
    # Comparing the first 16 elements usually avoids comparing the full arrays.
    return bool(others) and all(
        np.array_equal(first[index][:stop], other[index][:stop])
        for stop in (16, None)
        for other in others
        for index in range(len(first))
    )
