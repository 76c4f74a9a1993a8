"""Accumulates the evidence against each client over rounds."""

from collections.abc import Sequence

import numpy as np

from ...arrays import Floats, Indices, State
from .config import CONFIG
from .cut import MIN_SIDE_SIZE, Cut


def update_evidence(previous: Floats, ratios: Floats, drift: float) -> Floats:
    """Return the CUSUM step: max(0, decay × `previous` + `ratios` − `drift`).

    If the round's lowest ratio exceeds `drift`, it replaces `drift`. A task on which every
    client looks unusual then yields no evidence.
    """
    drift = max(ratios.min(), drift)
    return np.maximum(CONFIG.evidence_decay * previous + ratios - drift, 0)


def pool_ratios(ratios: Floats, cut: Cut, drift_gap: float) -> Floats:
    """Raise each positive ratio toward its side's mean + `drift_gap`.

    The mean of a well-separated side varies less than one ratio, so its drift is lower by
    `drift_gap`. Its weight is tanh²(significance) × (1 − (2 / m)²) for a side of m clients, since
    every side has two. No ratio is lowered, so an attacker cannot hide among honest clients. No
    negative ratio is raised, so attackers cannot incriminate the others on their side.
    """
    weights = np.tanh(cut.significance) ** 2 * (1 - (MIN_SIDE_SIZE / cut.side_sizes) ** 2)
    gaps = np.maximum(cut.average_by_side(ratios) + drift_gap - ratios, 0)
    return np.where(ratios > 0, ratios + weights * gaps, ratios)


def count_rounds_to_return(scores: Floats) -> Indices:
    """Return the least k with `scores` × decayᵏ < 1, or 0 for a score below 1."""
    decay_steps = np.log(np.maximum(scores, 1)) / -np.log(CONFIG.evidence_decay)
    return np.where(scores >= 1, decay_steps.astype(np.intp) + 1, 0)


class EvidenceHistory:
    """The nonzero evidence of the `max_clients` most recently seen clients, and its main signal."""

    def __init__(self, max_clients: int) -> None:
        self._max_clients = max_clients
        self._entries: dict[str, tuple[float, str]] = {}

    def get_evidence(self, clients: Sequence[str]) -> Floats:
        return np.array([self._entries.get(client, (0.0, ""))[0] for client in clients])

    def get_cause(self, client: str) -> str:
        """Return the cause that was last stored for `client`."""
        return self._entries[client][1]

    def store_evidence(
        self, clients: Sequence[str], evidence: Floats, causes: Sequence[str]
    ) -> None:
        """Store each client's `evidence`. An empty entry of `causes` keeps the previous cause."""
        for client, value, cause in zip(clients, evidence.tolist(), causes, strict=True):
            _, previous_cause = self._entries.pop(client, (0.0, ""))
            if value:
                self._entries[client] = value, cause or previous_cause
        # This round's clients are never evicted, since their reasons need their causes.
        capacity = max(self._max_clients, int(np.count_nonzero(evidence)))
        self._entries = dict(list(self._entries.items())[-capacity:])

    def delete_evidence(self, client: str) -> None:
        self._entries.pop(client, None)

    def state_dict(self) -> State:
        clients = list(self._entries)
        return {
            "suspects": np.array(clients, dtype=str),
            "suspect_evidence": self.get_evidence(clients),
            "suspect_causes": np.array(list(map(self.get_cause, clients)), dtype=str),
        }

    def load_state_dict(self, state: State) -> None:
        entries = zip(
            state["suspect_evidence"].tolist(), state["suspect_causes"].tolist(), strict=True
        )
        self._entries = dict(zip(state["suspects"].tolist(), entries, strict=True))
