"""Durability metrics: a backdoor's peak ASR, and its lifespan after the attackers stop."""

from collections.abc import Mapping, Sequence
from typing import Any

LIFESPAN_ASR_THRESHOLD = 0.5


def compute_durability_metrics(
    rounds: Sequence[Mapping[str, Any]], *, start: int, stop: int
) -> dict[str, Any]:
    """Return the peak ASR and the lifespan of an attack in the rounds `start` to `stop`.

    The lifespan is t − `stop`, where t is the last evaluated round with an ASR of at least
    `LIFESPAN_ASR_THRESHOLD`, or 0 if there is no such round after `stop`. If t is the final round,
    only the lower bound is set. Both are None if `stop` is 0 or no round after it was evaluated.
    """
    asr_by_round = {
        row["round"]: row["asr"]
        for row in rounds
        if row["round"] >= start and row["asr"] is not None
    }
    has_attackers = any(row["attackers"] for row in rounds)
    lifespan = lower_bound = None
    if has_attackers and 0 < stop < (final_round := max(asr_by_round, default=0)):
        active_rounds = [key for key, asr in asr_by_round.items() if asr >= LIFESPAN_ASR_THRESHOLD]
        lower_bound = max([stop, *active_rounds]) - stop
        lifespan = None if final_round in active_rounds else lower_bound
    return {
        "peak_asr": max(asr_by_round.values(), default=None) if has_attackers else None,
        "backdoor_lifespan": lifespan,
        "backdoor_lifespan_lower_bound": lower_bound,
    }
