"""Text summaries of a run, for the console, the log and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from fed_app.evaluation.durability import LIFESPAN_ASR_THRESHOLD
from fed_app.reporting.labels import format_client
from fed_app.reporting.metrics import BACKDOOR_METRICS, format_metric, is_percentage
from fed_app.reporting.operator_summary import describe_nodes
from fed_app.storage.data_record import DataRecord
from fed_app.storage.decision_log import get_decision
from fed_app.storage.node_names import read_names
from fed_app.storage.run_directory import CLIENTS_FILE, RunDirectory
from fed_app.storage.summary_metrics import read_complete_summary

MAX_LISTED_NAMES = 40
METRIC_NAMES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "rmse": "RMSE",
    "r2": "R²",
    "robust_accuracy": "robust accuracy",
    "asr": "attack success",
    "prediction_shift": "prediction shift",
}


def describe_columns(record: DataRecord | None) -> list[str]:
    """List the label, feature and ignored columns of `record`, if the data is tabular."""
    if record is None:
        return []
    lines = [f"Label column: {record.label_column!r}"] if record.label_column else []
    groups = {"Features": record.feature_columns, "Ignored columns": record.ignored_columns}
    for title, names in groups.items():
        if names:
            lines.append(f"{title} ({len(names)}): {_join_truncated(list(map(repr, names)))}")
    return lines


def describe_stalls(rounds: Sequence[int]) -> str:
    """Format the warning for `rounds`, in each of which every client was excluded."""
    numbers = f"round{'s' * (len(rounds) > 1)} {_join_truncated(list(map(str, rounds)))}"
    return (
        f"Every client was excluded in {numbers}, so the model did not change. "
        f"{CLIENTS_FILE} lists the reasons."
    )


def is_stalled(row: Mapping[str, Any]) -> bool:
    """Return whether a simulation's row of `rounds.csv` counts every client as excluded."""
    # The counts omit attackers that have stopped, but `train_loss` includes every accepted client.
    if row["honest"] is None or row["train_loss"] is not None:
        return False
    return bool(row["true_positives"] + row["false_positives"] == row["attackers"] + row["honest"])


def describe_round(row: Mapping[str, Any], *, has_attackers: bool = True) -> str:
    """Format the progress line for a `row` of `rounds.csv`."""
    parts = _format_model_metrics(row, has_attackers)
    if row["honest"] is not None:
        parts.append(
            f"excluded {row['true_positives']}/{row['attackers']} attackers "
            f"and {row['false_positives']}/{row['honest']} honest"
        )
    if row.get("would_exclude") is not None:
        parts.append(f"monitor mode: would exclude {_count_monitored_clients(row)}")
    return f"Round {row['round']:>3}: {', '.join(parts) or 'not evaluated'}"


def describe_run(run_directory: RunDirectory) -> list[str]:
    """Return summary lines with the run's exclusions and final metrics."""
    summary = run_directory.read_summary()
    lines = [*describe_defense(run_directory), *describe_durability(run_directory)]
    if metrics := _format_model_metrics(
        summary, run_directory.scenario.has_attackers_by(summary["round"])
    ):
        lines.append(f"After round {summary['round']}: {', '.join(metrics)}.")
    return lines


def describe_durability(run_directory: RunDirectory) -> list[str]:
    """Return summary lines with the peak ASR and the backdoor's lifespan, where they apply."""
    summary, lines = read_complete_summary(run_directory), []
    if summary["peak_asr"] is not None:
        lines.append(f"Peak attack success: {format_metric('asr', summary['peak_asr'])}%.")
    if (round_count := summary["backdoor_lifespan_lower_bound"]) is not None:
        is_exact = summary["backdoor_lifespan"] is not None
        lines.append(
            f"Backdoor lifespan (attack success of {LIFESPAN_ASR_THRESHOLD:.0%} or more): "
            f"{'' if is_exact else 'at least '}{round_count} round{'s' * (round_count != 1)} "
            f"after the attack stopped in round {run_directory.scenario.attack.stop}."
            f"{'' if is_exact else ' The backdoor outlived the run.'}"
        )
    return lines


def describe_defense(run_directory: RunDirectory) -> list[str]:
    """Return summary lines with the defense, its anchor and the excluded clients."""
    summary = run_directory.read_summary()
    excluded_text = _format_clients(_read_clients(run_directory, summary["round"], "excluded"))
    anchor = _describe_anchor(run_directory, summary["anchor_samples"])
    lines = [
        f"Defense: {run_directory.scenario.defense.name}, with {anchor}.",
        f"Excluded in the last round: {excluded_text}.",
    ]
    if summary["honest"] is not None:
        lines.append(
            f"That is {summary['true_positives']} of {summary['attackers']} attackers and "
            f"{summary['false_positives']} of {summary['honest']} honest clients."
        )
    if absent := _read_clients(run_directory, summary["round"], "absent"):
        lines.append(f"No reply in the last round: {_format_clients(absent)}.")
    if summary.get("would_exclude") is not None:
        monitored = _read_clients(run_directory, summary["round"], "would exclude")
        lines.append(
            f"Monitor mode kept, and enforce mode would exclude: {_format_clients(monitored)}."
        )
    lines += describe_nodes(run_directory, summary["round"])
    if summary["earliest_detection"]:
        lines.append(f"All attackers were first excluded in round {summary['earliest_detection']}.")
    if stalled_rounds := summary.get("stalled_rounds"):
        lines.append(f"Warning: {describe_stalls(stalled_rounds)}")
    return lines


def describe_outcome(run_directory: RunDirectory) -> str:
    """Summarize the last round's exclusions and metrics in one sentence."""
    summary = run_directory.read_summary()
    if summary["honest"] is None:
        excluded = (
            f"{len(_read_clients(run_directory, summary['round'], 'excluded'))} of the clients"
        )
    else:
        excluded = f"{summary['false_positives']} of {summary['honest']} honest clients"
    if summary["attackers"]:
        excluded = f"{summary['true_positives']} of {summary['attackers']} attackers and {excluded}"
    action = f"excluded {excluded}"
    if summary.get("would_exclude") is not None:
        action = f"only monitored, and would have excluded {_count_monitored_clients(summary)}"
    metrics = ", ".join(
        _format_model_metrics(summary, run_directory.scenario.has_attackers_by(summary["round"]))
    )
    return (
        f"In the last round ({summary['round']}), {run_directory.scenario.defense.name} "
        f"{action}{metrics and f', and the model ended with {metrics}'}."
    )


def _describe_anchor(run_directory: RunDirectory, sample_count: int) -> str:
    defense = run_directory.scenario.defense
    if sample_count:
        return f"an anchor of {sample_count} server samples"
    has_trusted_clients = defense.name == "layer-ad" and defense.trusted_clients
    return "trusted nodes as its anchor" if has_trusted_clients else "no anchor"


def _count_monitored_clients(row: Mapping[str, Any]) -> str:
    if row["would_exclude_honest"] is None:
        return f"{row['would_exclude']} of the clients"
    return (
        f"{row['would_exclude_attackers']}/{row['attackers']} attackers "
        f"and {row['would_exclude_honest']}/{row['honest']} honest"
    )


def _format_clients(labels: Sequence[str]) -> str:
    return f"client{'s' * (len(labels) > 1)} {_join_truncated(labels)}" if labels else "none"


def _read_clients(run_directory: RunDirectory, round_number: int, decision: str) -> list[str]:
    """Return the labels of the clients with `decision` in round `round_number`."""
    names = read_names(run_directory)
    rows = (
        row for row in run_directory.read_clients(round_number) if int(row["round"]) == round_number
    )
    return [format_client(row["client"], names) for row in rows if get_decision(row) == decision]


def _join_truncated(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + (", ..." if len(names) > MAX_LISTED_NAMES else "")


def _format_model_metrics(row: Mapping[str, Any], has_attackers: bool) -> list[str]:
    return [
        f"{name} {format_metric(key, row[key])}{'%' * is_percentage(key)}"
        for key, name in METRIC_NAMES.items()
        if row.get(key) is not None and (has_attackers or key not in BACKDOOR_METRICS)
    ]
