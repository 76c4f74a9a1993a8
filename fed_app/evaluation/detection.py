"""Detection metrics: compares a defense's verdicts with a simulation's true roles."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from fed_app.config.components import STANDARD
from fed_app.datasets.population import ATTACKED, ATTACKER, HONEST

Row = Mapping[str, Any]

# An attacker after `attack.stop` has neither these roles nor `ATTACKER`, so no metric counts it.
HONEST_ROLES = (HONEST, ATTACKED)


def compute_round_metrics(clients: Sequence[Row]) -> dict[str, Any]:
    """Count a round's true and false positives, for exclusions and for loss selections."""
    attackers = [client["excluded"] for client in clients if client["role"] == ATTACKER]
    honest = [client["excluded"] for client in clients if client["role"] in HONEST_ROLES]
    selections = [
        (client["role"] == ATTACKED, client["declared"] != STANDARD)
        for client in clients
        if client["role"] in HONEST_ROLES
    ]
    return {
        "true_positives": sum(attackers),
        "false_positives": sum(honest),
        "recall": _compute_fraction(sum(attackers), len(attackers)),
        "attackers": len(attackers),
        "honest": len(honest),
        "right_selections": sum(attacked == selected for attacked, selected in selections),
        "false_alarms": selections.count((False, True)),
    }


def compute_monitor_metrics(clients: Sequence[Row]) -> dict[str, int]:
    """Count the clients that only monitor mode kept in a round, and by role if roles are known."""
    roles = [client["role"] for client in clients if client.get("would_exclude")]
    counts = {"would_exclude": len(roles)}
    if all(client["role"] for client in clients):
        counts["would_exclude_attackers"] = roles.count(ATTACKER)
        counts["would_exclude_honest"] = sum(role in HONEST_ROLES for role in roles)
    return counts


def compute_run_metrics(rounds: Sequence[Row]) -> dict[str, Any]:
    """Return the first round with recall 1, its false positives, and the run's detection rates."""

    def sum_column(column: str) -> int:
        return sum(row[column] or 0 for row in rounds)

    first = next((row for row in rounds if row["recall"] == 1), {})
    return {
        "earliest_detection": first.get("round"),
        "false_positives_at_detection": first.get("false_positives"),
        "overall_recall": _compute_fraction(sum_column("true_positives"), sum_column("attackers")),
        "honest_excluded": _compute_fraction(sum_column("false_positives"), sum_column("honest")),
        "selection_accuracy": _compute_fraction(
            sum_column("right_selections"), sum_column("honest")
        ),
        "false_alarm_rate": _compute_fraction(sum_column("false_alarms"), sum_column("honest")),
    }


def compute_max_client_false_positive_rate(
    verdicts: Iterable[tuple[str, str, bool]],
) -> float | None:
    """Return the highest share of its honest rounds in which one client was excluded.

    `verdicts` has a (client, role, excluded) tuple for each round and participant.
    """
    exclusions = defaultdict(list)
    for client, role, excluded in verdicts:
        if role in HONEST_ROLES:
            exclusions[client].append(excluded)
    return max(map(fmean, exclusions.values()), default=None)


def _compute_fraction(count: int, total_count: int) -> float | None:
    return count / total_count if total_count else None
