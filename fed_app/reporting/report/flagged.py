"""The report's sections about the clients that were excluded, or would have been."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from fed_app.config.scenario import Scenario
from fed_app.reporting.client_history import (
    HISTORY_COLUMNS,
    History,
    compute_mean_signals,
    describe_decisions,
    describe_peers,
    describe_return,
    describe_signals,
    format_history_rows,
    read_histories,
)
from fed_app.reporting.labels import format_client
from fed_app.reporting.report.page import Chart, Table
from fed_app.reporting.report.style import create_figure, create_round_locator, select_ticks
from fed_app.storage.decision_log import FLAGGED_DECISIONS, get_decision
from fed_app.storage.run_directory import RunDirectory

# Beyond this total, each client's expandable table has only its latest rounds.
MAX_HISTORY_ROWS = 5000
MAX_LABEL_COUNT = 40


def build_flagged_sections(
    run_directory: RunDirectory, rows: Sequence[Mapping[str, str]], names: Mapping[str, str]
) -> Iterator[Chart | Table | None]:
    """Yield the sections for the flagged clients among the `rows` of `clients.csv`."""
    if flagged := {row["client"] for row in rows if get_decision(row) in FLAGGED_DECISIONS}:
        clients = sorted(flagged, key=lambda client: (len(client), client))
        histories = read_histories(run_directory, dict.fromkeys(clients), int(rows[-1]["round"]))
        yield _build_table(histories, names, run_directory.scenario)
        yield _build_chart(histories, names)


def _build_table(
    histories: Mapping[str, History], names: Mapping[str, str], scenario: Scenario
) -> Table:
    rows = [
        [
            format_client(client, names),
            describe_decisions(history),
            describe_signals(compute_mean_signals(history)),
            describe_peers(history, names),
            describe_return(client, history, scenario),
        ]
        for client, history in histories.items()
    ]
    round_count = max(MAX_HISTORY_ROWS // len(histories), 1)
    expansions = [
        Table(
            f"History of client {format_client(client, names)}",
            "`fedward explain` has the earlier rounds." * (len(history) > round_count),
            HISTORY_COLUMNS,
            format_history_rows(history[-round_count:]),
            left_aligned=True,
        )
        for client, history in histories.items()
    ]
    caption = (
        "Each client that was excluded in some round, or that only monitor mode kept. A signal's "
        "value is how much it raised the log-likelihood ratio, on average over those rounds."
    )
    columns = ["Client", "Decisions", "Main signals", "Correlates with", "Status"]
    return Table(
        "Flagged clients", caption, columns, rows, left_aligned=True, expansions=expansions
    )


def _build_chart(histories: Mapping[str, History], names: Mapping[str, str]) -> Chart | None:
    means = [compute_mean_signals(history) for history in histories.values()]
    if not (codes := list(dict.fromkeys(code for signals in means for code in signals))):
        return None
    figure = create_figure(2.6 + 0.17 * min(len(histories), MAX_LABEL_COUNT))
    score_axes, signal_axes = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    _draw_scores(score_axes, list(histories.values()))
    contributions = np.array([[signals.get(code, np.nan) for code in codes] for signals in means])
    limit = max(np.nanmax(abs(contributions)), 1)
    image = signal_axes.imshow(contributions, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    figure.colorbar(image, label="Mean contribution", location="top", aspect=25)
    signal_axes.set_xticks(range(len(codes)), codes, rotation=35, ha="right")
    labels = [names.get(client, client) for client in histories]
    score_axes.set_yticks(*select_ticks(labels, MAX_LABEL_COUNT, 24))
    caption = (
        "Left: each flagged client's score. A score of 1 or more flags it. Gray is a round "
        "without a score. Right: each signal's contribution in the client's flagged rounds."
    )
    return Chart("flagged-clients", "Scores and signals", caption, figure)


def _draw_scores(axes: Axes, histories: Sequence[History]) -> None:
    last_round = max(history[-1].round for history in histories)
    scores = np.full((len(histories), last_round), np.nan)
    for row, history in enumerate(histories):
        for entry in history:
            scores[row, entry.round - 1] = entry.score
    highest = max(np.nan_to_num(scores).max(), 2)
    extent = 0.5, last_round + 0.5, len(histories) - 0.5, -0.5
    norm = SymLogNorm(1, vmin=0, vmax=highest)
    image = axes.imshow(scores, "YlOrRd", norm, aspect="auto", extent=extent)
    axes.figure.colorbar(image, label="Score", location="top", aspect=37, format="%g")
    axes.set(xlabel="Round", ylabel="Client", facecolor="#DDDDDD")
    axes.xaxis.set_major_locator(create_round_locator())
