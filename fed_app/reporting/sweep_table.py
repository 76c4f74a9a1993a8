"""A sweep's table of means over seeds, for the console and the report."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
from rich.table import Table

from fed_app.evaluation.durability import LIFESPAN_ASR_THRESHOLD
from fed_app.reporting.metrics import BACKDOOR_METRICS, format_metric, is_percentage
from fed_app.storage.results import aggregate_over_seeds, is_attack_free

FLOOR_NOTE = "The ASR of runs without attackers is the clean model's floor."
LIFESPAN = "backdoor_lifespan_lower_bound"
LIFESPAN_NOTE = (
    "Lifespan is the number of rounds from attack.stop to the last ASR of "
    f"{LIFESPAN_ASR_THRESHOLD:.0%} or more. ≥ marks a lower bound: a backdoor outlived its run."
)
HEADINGS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "rmse": "RMSE",
    "r2": "R²",
    "robust_accuracy": "robust",
    "asr": "ASR",
    "prediction_shift": "shift",
    "peak_asr": "peak ASR",
    LIFESPAN: "lifespan",
    "overall_recall": "recall",
    "honest_excluded": "FPR",
}


@dataclass(frozen=True)
class SeedMeans:
    """Formatted statistics. Each of `rows` has a cell per setting, then a cell per metric."""

    setting_headings: list[str]
    metric_headings: list[str]
    rows: list[list[str]]
    caption: str


def format_seed_means(results: pd.DataFrame) -> SeedMeans:
    """Format the mean and standard deviation of `results` over seeds."""
    metrics = select_measured_metrics(results, HEADINGS)
    if is_attack_free(results):
        metrics = [metric for metric in metrics if metric not in BACKDOOR_METRICS]
    means = aggregate_over_seeds(
        results, [key for key in (*HEADINGS, "backdoor_lifespan") if key in results]
    )
    rows, has_floor = [], False
    for cell, row in means.iterrows():
        settings = cell if isinstance(cell, tuple) else (cell,)
        cells = {metric: format_statistics(metric, row[metric]) for metric in metrics}
        if cells.get("asr") and not row["overall_recall"]["count"]:
            cells["asr"] += " (floor)"
            has_floor = True
        if cells.get(LIFESPAN) and row["backdoor_lifespan"]["count"] < row[LIFESPAN]["count"]:
            # The standard deviation of lower bounds is not a bound, so it is omitted.
            cells[LIFESPAN] = f"≥ {format_metric(LIFESPAN, row[LIFESPAN]['mean'])}"
        rows.append([*map(str, settings), *cells.values()])
    numbers = ", ".join(HEADINGS[metric] for metric in metrics if not is_percentage(metric))
    sentences = [
        f"Percent{numbers and f', except {numbers}'}: mean ± standard deviation over seeds.",
        *[FLOOR_NOTE] * has_floor,
        *[LIFESPAN_NOTE] * (LIFESPAN in metrics),
    ]
    headings = [HEADINGS[metric] for metric in metrics]
    return SeedMeans(list(map(str, means.index.names)), headings, rows, " ".join(sentences))


def build_sweep_table(results: pd.DataFrame) -> Table:
    """Build the console table of `format_seed_means`."""
    means = format_seed_means(results)
    table = Table(box=None, caption=means.caption)
    for heading in means.setting_headings:
        table.add_column(heading, overflow="fold")
    for heading in means.metric_headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in means.rows:
        table.add_row(*row)
    return table


def select_measured_metrics(results: pd.DataFrame, metrics: Iterable[str]) -> list[str]:
    """Return the `metrics` with a value in `results`. Format 1 tables lack some metric columns."""
    return [metric for metric in metrics if metric in results and results[metric].notna().any()]


def format_statistics(metric: str, statistics: pd.Series) -> str:
    """Format the `mean` of `metric`, followed by `std` if `count` is above 1."""
    if not statistics["count"]:
        return ""
    text = format_metric(metric, statistics["mean"])
    if statistics["count"] > 1:
        text += f" ± {format_metric(metric, statistics['std']).removeprefix('+')}"
    return text
