"""The report page of a sweep."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fed_app.reporting.report.comparison import DEFENSE, SHARE, SweepComparison, format_setting
from fed_app.reporting.report.confusion import build_confusion_chart
from fed_app.reporting.report.heat_map import build_heat_map_chart
from fed_app.reporting.report.page import Chart, Page, Table
from fed_app.reporting.report.sweep_curves import (
    build_adversarial_charts,
    build_asr_chart,
    build_attacker_share_chart,
    build_training_loss_chart,
)
from fed_app.reporting.sweep_table import FLOOR_NOTE, format_seed_means, format_statistics
from fed_app.storage.results import is_attack_free


def build_sweep_page(path: Path) -> Page:
    """Build the report page of the finished or unfinished sweep in `path`."""
    sweep = SweepComparison.from_directory(path)
    statuses = sweep.runs.drop_duplicates("run")["status"].value_counts()
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    details = (
        "Metrics are from each run's last round, unless they are plotted by round. Each mean is "
        "over the finished seeds of one scenario."
    )
    return Page(f"Fedward sweep: {path.name}", f"Runs: {counts}.", details, _build_sections(sweep))


def _build_sections(sweep: SweepComparison) -> Iterator[Chart | Table | None]:
    if len(sweep.finished):
        yield build_heat_map_chart(sweep)
        yield _build_detection_table(sweep) if sweep.has_attackers else None
        yield _build_means_table(sweep)
        yield build_asr_chart(sweep)
        yield from build_adversarial_charts(sweep)
        yield build_training_loss_chart(sweep)
        yield _build_defense_confusion_chart(sweep)
        yield build_attacker_share_chart(sweep)
    rows = [
        (
            run["run"],
            ", ".join(filter(None, [title, run[DEFENSE]])),
            run["seed"],
            status,
            run["error"],
        )
        for title, group in sweep.group_runs(sweep.runs)
        for run in group.to_dict("records")
        if (status := run["status"]) != "finished"
    ]
    if rows:
        caption = "These runs are omitted from all means. Repeat the sweep command to run them."
        columns = ["Run", "Settings", "Seed", "Status", "Error"]
        yield Table("Unfinished runs", caption, columns, rows, left_aligned=True)


def _build_means_table(sweep: SweepComparison) -> Table:
    means = format_seed_means(sweep.runs)
    columns = [*means.setting_headings, *means.metric_headings]
    return Table(
        "Means over seeds",
        means.caption,
        columns,
        means.rows,
        label_count=len(means.setting_headings),
    )


def _build_detection_table(sweep: SweepComparison) -> Table:
    """Build Table I of Ranjan et al.: ASR, earliest detection and false positives."""
    excluding = sweep.finished[["overall_recall", "honest_excluded"]].gt(0).any(axis=1)
    detectors = set(sweep.finished.loc[excluding, DEFENSE])
    columns = {
        name: ["ASR", "ED", "FP"][: 3 if name in detectors else 1] for name in sweep.defenses
    }
    rows = []
    for title, group in sweep.group_runs(sweep.runs):
        row = [title or format_setting(SHARE, group)]
        for name, runs in ((name, group[group[DEFENSE] == name]) for name in columns):
            row += _format_detection_cells(runs)[: len(columns[name])]
        rows.append(row)
    caption = (
        "ASR is the attack success rate in percent, with its standard deviation over seeds. ED is "
        "the earliest round that excluded every attacker, and FP the honest clients excluded in "
        "it; both are omitted for defenses with no exclusions. (2/3) is a mean over 2 of 3 seeds."
    )
    if sweep.has_attack_free_runs:
        caption += f" {FLOOR_NOTE}"
    headings = ["Attack", *(heading for names in columns.values() for heading in names)]
    groups = [("", 1), *((name, len(names)) for name, names in columns.items())]
    return Table("Attack success and detection", caption, headings, rows, groups)


def _format_detection_cells(runs: pd.DataFrame) -> list[str]:
    finished = runs[runs["status"] == "finished"]
    if finished.empty:
        return [", ".join(runs["status"].unique()), "", ""]
    asr = format_statistics(
        "asr", finished["asr"].astype(float).agg(["mean", "std", "count"])
    ) + _format_seed_count(finished, runs)
    if asr and is_attack_free(finished):
        asr += " (floor)"
    detected = finished[finished["earliest_detection"].notna()]
    if detected.empty:
        return [asr, "never" if finished["overall_recall"].notna().any() else "", ""]
    first, false_positives = detected[["earliest_detection", "false_positives_at_detection"]].mean()
    return [
        asr,
        f"{round(first, 1):g}{_format_seed_count(detected, finished)}",
        f"{round(false_positives, 1):g}",
    ]


def _format_seed_count(subset: pd.DataFrame, runs: pd.DataFrame) -> str:
    return f" ({len(subset)}/{len(runs)})" if len(subset) < len(runs) else ""


def _build_defense_confusion_chart(sweep: SweepComparison) -> Chart | None:
    """Plot figure 3 of Ranjan et al.: a matrix per defense, at the highest `attack.share`."""
    title, group = max(sweep.group_runs(sweep.finished), key=lambda item: item[1][SHARE].iloc[0])
    summaries = {
        str(name): [sweep.get_run_directory(run).read_summary() for run in runs["run"]]
        for name, runs in group.groupby(DEFENSE, sort=False)
    }
    first = next(iter(summaries.values()))[0]
    if not first.get("confusion"):
        return None
    matrices = {
        name: sum(pd.DataFrame(summary["confusion"]) for summary in seeds)
        for name, seeds in summaries.items()
    }
    caption = (
        f"Clean test samples, summed over seeds, for: {title or format_setting(SHARE, group)}."
    )
    return build_confusion_chart(matrices, first["classes"], caption)
