"""The metrics of `summary.json` that earlier releases did not write, computed from the tables."""

from typing import Any

from fed_app.evaluation.durability import compute_durability_metrics
from fed_app.storage.run_directory import SCENARIO_FILE, RunDirectory

HISTORY_METRICS = (
    "peak_asr",
    "backdoor_lifespan",
    "backdoor_lifespan_lower_bound",
    "max_client_false_positive_rate",
)


def compute_history_metrics(run_directory: RunDirectory) -> dict[str, Any]:
    """Compute `HISTORY_METRICS` from `rounds.csv` and `clients.csv`."""
    # Imported here, since it loads NumPy, which the start of a run does not need.
    from fed_app.evaluation.detection import compute_max_client_false_positive_rate

    attack, rounds = run_directory.scenario.attack, run_directory.read_rounds()
    clients = (
        (row["client"], row["role"], row["excluded"] == "True")
        for row in run_directory.read_clients(up_to=len(rounds))
    )
    return {
        **compute_durability_metrics(rounds, start=attack.start, stop=attack.stop),
        "max_client_false_positive_rate": compute_max_client_false_positive_rate(clients),
    }


def read_complete_summary(run_directory: RunDirectory) -> dict[str, Any]:
    """Return the contents of `summary.json`, with `HISTORY_METRICS` added if it lacks them."""
    summary = run_directory.read_summary()
    if summary.keys() >= set(HISTORY_METRICS):
        return summary
    if not (run_directory.path / SCENARIO_FILE).exists():
        return summary | dict.fromkeys(HISTORY_METRICS)
    return summary | compute_history_metrics(run_directory)
