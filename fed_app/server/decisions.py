"""Converts a `Verdict` to the run's records of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fed_app.storage.decision_log import (
    WOULD_APPLY,
    WOULD_EXCLUDE,
    ClientEvidence,
    RoundDecisions,
    TriggerRecord,
)
from fed_app.strategies import ClientVerdict, Verdict


def build_verdict_cells(record: ClientVerdict) -> dict[str, Any]:
    """Return the cells of `clients.csv` for `record`, and its `would_exclude`."""
    reason, decision = record.reason, record.if_enforced
    if decision and (record.would_exclude or decision.reason):
        prefix = WOULD_EXCLUDE if record.would_exclude else WOULD_APPLY
        reason = prefix + decision.reason + (reason and f"; applied: {reason}")
    return {
        "excluded": bool(record.excluded),
        "weight": record.weight,
        "score": record.score,
        "reason": reason,
        "would_exclude": record.would_exclude,
    }


def build_round_decisions(verdict: Verdict, unseen_nodes: Sequence[str]) -> RoundDecisions:
    """Return the line of `decisions.jsonl` for `verdict`."""
    signal_codes = next((tuple(record.signals) for record in verdict.clients if record.signals), ())
    clients = {
        record.client: ClientEvidence(
            signals=_round_values(list(record.signals.values()), 2),
            peers={peer: round(value, 3) for peer, value in record.peers.items()},
            rounds_to_return=record.rounds_to_return,
        )
        for record in verdict.clients
        if record.signals or record.peers or record.rounds_to_return is not None
    }
    triggers = tuple(
        TriggerRecord(
            target=trigger.target,
            shape=trigger.mask.shape,
            indices=tuple(np.flatnonzero(trigger.mask).tolist()),
            values=_round_values(trigger.values[trigger.mask].tolist(), 4),
        )
        for trigger in verdict.triggers
    )
    return RoundDecisions(
        round=verdict.round,
        note=verdict.note,
        unseen_nodes=tuple(unseen_nodes),
        triggers=triggers,
        signal_codes=signal_codes,
        clients=clients,
    )


def _round_values(values: Sequence[float], decimals: int) -> tuple[float, ...]:
    # JSON has neither NaN nor infinity.
    return tuple(round(value, decimals) for value in np.nan_to_num(values).tolist())
