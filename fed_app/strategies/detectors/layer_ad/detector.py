"""LayerAD's round: measure the signals, apply the decision rule, and accumulate evidence."""

from collections.abc import Iterable, Mapping

import numpy as np

from ...arrays import Floats, Indices, State
from ...layout import Layout
from ...output_layer import OutputLayerOption
from ...probe import Probe
from ...seed import decode_seed, encode_seed, resolve_seed
from ...updates import AnchorFn, Updates
from ..detector import Detection, Detector
from .adversarial_trainers import find_adversarial_trainers
from .assessment import Assessment, Assessor
from .config import CONFIG
from .cut import MIN_CLIENTS, Cut
from .decision_rule import load_decision_rule
from .evidence import EvidenceHistory, count_rounds_to_return
from .measurement import Measurement, SignalSet

DEFAULT_MAX_CLIENTS = 2000
DEFAULT_FALSE_POSITIVE_RATE = 0.01
DEFERRED, UNRESOLVED = "update_deferred", "unresolved_split"


class LayerADDetector(Detector):
    """Omits the updates of clients against which its signals have accumulated evidence.

    A client's score is its evidence over `CONFIG.evidence_threshold`. From a score of 1, its update
    is omitted. If all of the evidence is from this round, the update is only deferred. Otherwise
    the client is excluded, and its earlier contributions are revoked.

    `LayerAD` describes the arguments. Every random draw derives from `seed` and the round number.
    `state_dict` saves the seed, and `load_state_dict` restores it.
    """

    state_version = 2
    supports_trust = True

    def __init__(
        self,
        *,
        probe: Probe | None = None,
        anchor_fn: AnchorFn | None = None,
        trusted_clients: Iterable[str | int] = (),
        false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
        adversarial_training: bool = False,
        output_layer: OutputLayerOption = None,
        max_clients: int = DEFAULT_MAX_CLIENTS,
        seed: int | None = None,
    ) -> None:
        if isinstance(trusted_clients, str):
            raise TypeError("trusted_clients is a collection of client ids, not one string")
        if max_clients < 1:
            raise ValueError(f"max_clients must be at least 1, not {max_clients}")
        self._rule = load_decision_rule(has_samples=bool(probe))
        lowest, highest = self._rule.false_positive_rates[[0, -1]]
        if not lowest <= false_positive_rate <= highest:
            raise ValueError(
                f"false_positive_rate must be from {lowest} to {highest}, not {false_positive_rate}"
            )
        self.probe = probe
        self.trusted_clients = frozenset(map(str, trusted_clients))
        self._adversarial_training = adversarial_training
        self._assessor = Assessor(self._rule, false_positive_rate)
        self._seed = resolve_seed(seed)
        self._history = EvidenceHistory(max_clients)
        self._signals = SignalSet(
            probe=probe, anchor_fn=anchor_fn, output_layer=output_layer, max_clients=max_clients
        )

    def check_model(self, layout: Layout) -> None:
        super().check_model(layout)
        self._signals.inspect_model(layout)

    def detect(self, updates: Updates) -> Detection:
        clients = updates.clients
        previous = self._history.get_evidence(clients)
        measurement, (features, evidence, causes) = self._assess_round(updates, previous)
        contributions = self._rule.compute_contributions(features)
        signals = {code: contributions[code] for code in measurement.statistics}
        for row in np.flatnonzero(evidence > CONFIG.evidence_decay * previous).tolist():
            causes[row] = causes[row] or self._find_cause(signals, row)
        self._history.store_evidence(clients, evidence, causes)
        scores = evidence / CONFIG.evidence_threshold
        is_omitted, is_excluded = scores >= 1, (scores >= 1) & (previous > 0)
        reasons = [""] * len(clients)
        for row in np.flatnonzero(is_omitted).tolist():
            reasons[row] = self._format_reason(clients[row], scores[row], is_excluded[row])
        note = ""
        if not (self.probe or is_omitted.any()):
            note, members = _describe_split(updates, measurement.cut)
            for row in members.tolist():
                reasons[row] = UNRESOLVED
        trust = np.where(is_omitted, 0.0, 1.0)
        # Honest models have strong patterns too, so an audit also needs a suspected client.
        is_classifier = self.probe and self.probe.task == "classification"
        triggers = self._signals.get_strong_triggers() if is_omitted.any() and is_classifier else ()
        return Detection(
            trust,
            scores,
            reasons,
            measurement.graph,
            note,
            is_excluded,
            triggers,
            signals=signals,
            rounds_to_return=count_rounds_to_return(scores),
        )

    def trust_client(self, client: str) -> None:
        super().trust_client(client)
        self._history.delete_evidence(client)

    def _assess_round(self, updates: Updates, previous: Floats) -> tuple[Measurement, Assessment]:
        """Assess all clients, and then each subset within which the first cut can hide attackers.

        Those are the standard clients that remain, and each side's adversarial trainers. Compared
        with each other, trainers skip no signal.
        """
        rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(updates.round,)))
        context = self._signals.build_context(updates, self.trusted_clients, rng)
        measurement = self._signals.measure_context(context)
        is_trainer = np.zeros(len(updates), dtype=bool)
        if self._adversarial_training:
            is_trainer = find_adversarial_trainers(context)
        assessment = self._assessor.assess_clients(measurement, previous, is_trainer)
        is_trusted = [client in self.trusted_clients for client in updates.clients]
        is_kept = (assessment.evidence < CONFIG.evidence_threshold) | is_trusted
        is_remaining = is_kept & ~is_trainer
        # Without an anchor, two minorities in turn could make up the honest majority.
        is_remaining &= measurement.has_anchor and not is_remaining.all()
        # Splitting by side keeps out a misclassified standard client, which would skew the subset.
        side = measurement.cut.side
        for rows in map(np.flatnonzero, (is_remaining, is_trainer & side, is_trainer & ~side)):
            if len(rows) >= MIN_CLIENTS:
                subset = self._signals.measure_subset(context, measurement, rows)
                assessment.merge_subset(rows, self._assessor.assess_clients(subset, previous[rows]))
        assessment.evidence[is_trusted] = 0
        return measurement, assessment

    def _find_cause(self, signals: Mapping[str, Floats], row: int) -> str:
        """Return the start of a reason for client `row`, up to its score."""
        code = max(signals, key=lambda code: signals[code][row])
        return f"{code} ({self._signals.signals[code].describe_client(row)}"

    def _format_reason(self, client: str, score: float, is_excluded: bool) -> str:
        cause = self._history.get_cause(client)
        if not is_excluded:
            cause = f"{DEFERRED} (signal={cause.replace(' (', ', ')}"
        return f"{cause}score={score:.1f}, threshold=1)"

    def state_dict(self) -> State:
        seed = {"seed": encode_seed(self._seed)}
        return seed | self._signals.state_dict() | self._history.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._seed = decode_seed(state["seed"])
        self._signals.load_state_dict(state)
        self._history.load_state_dict(state)
        for client in self.trusted_clients:
            self._history.delete_evidence(client)


def _describe_split(updates: Updates, cut: Cut) -> tuple[str, Indices]:
    """Return a round's note, and the rows of the smaller side if `cut` is significant."""
    no_rows = np.zeros(0, np.intp)
    if len(updates) < MIN_CLIENTS:
        return Detection.from_too_few_updates(updates).note, no_rows
    if cut.significance < 1:
        return "", no_rows
    rows = np.flatnonzero(cut.side if 2 * cut.side.sum() <= len(updates) else ~cut.side)
    members = " ".join(updates.clients[row] for row in rows)
    return f"{UNRESOLVED} (clients={members}, significance={cut.significance:.1f})", rows
