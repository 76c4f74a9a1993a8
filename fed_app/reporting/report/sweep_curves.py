"""A sweep's line charts: figures 2 and 4 of Ranjan et al., and those of adversarial training."""

import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd
from matplotlib.lines import Line2D

from fed_app.reporting.metrics import is_percentage
from fed_app.reporting.report.comparison import (
    DEFENSE,
    LOSS,
    RATE,
    SHARE,
    SweepComparison,
    format_setting,
)
from fed_app.reporting.report.page import Chart
from fed_app.reporting.report.style import (
    LABELS,
    create_figure,
    get_line_style,
    label_axes,
    mark_attack_stop,
    truncate_label,
)
from fed_app.reporting.sweep_table import FLOOR_NOTE, select_measured_metrics
from fed_app.storage.results import is_attack_free

Groups = Sequence[tuple[str, pd.DataFrame]]

X_LABELS = {"round": "Round", SHARE: "Share of attackers", RATE: "Clients under attack (AR)"}
ACCURACY_METRICS = ["accuracy", "robust_accuracy"]
MAX_GROUPS = 6
MAX_ADVERSARIAL_GROUPS = 12
MAX_ASR_GROUPS = 12


def build_asr_chart(sweep: SweepComparison) -> Chart | None:
    """Plot ASR by round for each setting with attackers."""
    groups = [
        (title or format_setting(SHARE, group), group)
        for title, group in sweep.group_runs(sweep.finished)
        if not is_attack_free(group) and group["asr"].notna().any()
    ]
    builder = _LineChartBuilder(sweep, "round", ["asr"], [DEFENSE])
    return builder.build_chart("asr", "Attack success by round", groups, MAX_ASR_GROUPS)


def build_training_loss_chart(sweep: SweepComparison) -> Chart | None:
    """Plot training loss by round at the lowest and the highest `attack.share`."""
    groups = [
        (_join_labels(title, format_setting(SHARE, runs) * sweep.has_attackers), runs)
        for title, group in sweep.group_runs(sweep.finished, across=[SHARE])
        for share, runs in group.groupby(SHARE)
        if share in _get_share_range(group[SHARE])
    ]
    builder = _LineChartBuilder(sweep, "round", ["train_loss"], [DEFENSE])
    return builder.build_chart("training-loss", "Training loss by round", groups)


def _get_share_range(shares: pd.Series) -> tuple[float, float]:
    """Return the minimum and maximum of `shares`, ignoring 0 if at least two other values exist."""
    nonzero_shares = shares[shares > 0]
    return (nonzero_shares if nonzero_shares.nunique() > 1 else shares).min(), shares.max()


def build_attacker_share_chart(sweep: SweepComparison) -> Chart | None:
    """Plot accuracy, F1 or AUC, and ASR against `attack.share`.

    In regression, plot R² and the prediction shift.
    """
    measured = select_measured_metrics(sweep.finished, ["accuracy", "auc", "r2"])
    metrics = ["accuracy", "auc" if "auc" in measured else "f1", "asr"]
    if "r2" in measured:
        metrics = [*metrics[:2] * ("accuracy" in measured), "r2", "prediction_shift", "asr"]
    builder = _LineChartBuilder(sweep, SHARE, metrics, [DEFENSE])
    groups = sweep.group_runs(sweep.finished, across=[SHARE])
    return builder.build_chart("attackers", "Against the share of attackers", groups)


def build_adversarial_charts(sweep: SweepComparison) -> Iterator[Chart | None]:
    """Plot natural and robust accuracy by round and against `adversarial.rate` (AR)."""
    if sweep.finished["robust_accuracy"].isna().all():
        return
    varied = [key for key in (RATE, LOSS, DEFENSE) if sweep.is_varied(key)] or [DEFENSE]
    merged_groups = sweep.group_runs(sweep.finished, across=[RATE, LOSS])
    groups = [
        (_join_labels(title, *(format_setting(key, runs) for key in varied[1:])), runs)
        for title, group in merged_groups
        for _, runs in (group.groupby(varied[1:], sort=False) if varied[1:] else [((), group)])
        if runs["robust_accuracy"].notna().any()
    ]
    builder = _LineChartBuilder(sweep, "round", ACCURACY_METRICS, varied[:1])
    yield builder.build_chart(
        "robustness", "Natural and robust accuracy by round", groups, MAX_ADVERSARIAL_GROUPS
    )
    if RATE in varied:
        builder = _LineChartBuilder(sweep, RATE, ACCURACY_METRICS, varied[1:] or [DEFENSE])
        yield builder.build_chart("trade-off", "The trade-off against AR", merged_groups)


def _join_labels(*parts: str) -> str:
    return ", ".join(filter(None, parts))


class _LineChartBuilder:
    """Plots one panel per group and metric, with one line per value of the `series` settings."""

    def __init__(
        self, sweep: SweepComparison, x: str, metrics: list[str], series: list[str]
    ) -> None:
        self._sweep, self._x, self._metrics, self._series = sweep, x, metrics, series
        # Labels are indexed over all runs, so that a series has the same style in every chart.
        self._series_labels = [
            self._format_series_label(runs) for _, runs in sweep.runs.groupby(series, sort=False)
        ]

    def _format_series_label(self, runs: pd.DataFrame) -> str:
        return _join_labels(*(format_setting(key, runs) for key in self._series))

    def build_chart(
        self, name: str, title: str, groups: Groups, max_groups: int = MAX_GROUPS
    ) -> Chart | None:
        groups = [item for item in groups if self._x == "round" or item[1][self._x].nunique() > 1]
        if not groups:
            return None
        plotted_groups = groups[:max_groups]
        columns = len(self._metrics) if len(self._metrics) > 1 else min(len(plotted_groups), 3)
        rows = -(-len(plotted_groups) * len(self._metrics) // columns)
        figure = create_figure(
            3 * rows + 0.2 * (len(self._series_labels) // 4 + 1), min(3 + 4 * columns, 11)
        )
        legend_handles: dict[str, Line2D] = {}
        for heading, group in plotted_groups:
            lines = {
                self._format_series_label(runs): self._load_points(runs)
                for _, runs in group.groupby(self._series, sort=False)
            }
            for metric in self._metrics:
                axes = figure.add_subplot(rows, columns, len(figure.axes) + 1)
                for label, points in lines.items():
                    seeds = points[[self._x, metric]].dropna().astype(float).groupby(self._x)
                    means = seeds[metric].agg(["mean", "min", "max"])
                    style = get_line_style(self._series_labels.index(label), len(means))
                    (legend_handles[label],) = axes.plot(means.index, means["mean"], **style)
                    band = {"color": style["color"], "alpha": 0.15, "linewidth": 0}
                    axes.fill_between(means.index, means["min"], means["max"], **band)
                if (self._x, metric) == ("round", "asr"):
                    scenario = self._sweep.get_run_directory(group["run"].iloc[0]).scenario
                    mark_attack_stop(axes, scenario)
                label_axes(axes, X_LABELS[self._x], LABELS[metric], is_rate=is_percentage(metric))
                axes.set_title(textwrap.fill(truncate_label(heading, 120), 40))
        labels = [truncate_label(label, 40) for label in legend_handles]
        legend_columns = max(int(12 * figure.get_figwidth()) // (max(map(len, labels)) + 8), 1)
        figure.legend(
            legend_handles.values(), labels, loc="outside upper center", ncols=legend_columns
        )
        caption = "Lines show the mean over seeds; bands show the minimum and maximum."
        if "asr" in self._metrics and self._x == "round":
            caption += " A dashed vertical line marks attack.stop, if it is set."
        elif "asr" in self._metrics and self._sweep.has_attack_free_runs:
            caption += f" {FLOOR_NOTE}"
        if len(groups) > len(plotted_groups):
            caption += f" These are the first {len(plotted_groups)} of {len(groups)} settings."
        return Chart(name, title, caption, figure)

    def _load_points(self, runs: pd.DataFrame) -> pd.DataFrame:
        if self._x != "round":
            return runs
        rows = [
            row for run in runs["run"] for row in self._sweep.get_run_directory(run).read_rounds()
        ]
        return pd.DataFrame(rows, columns=["round", *self._metrics])
