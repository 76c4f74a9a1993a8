"""The output of `fedward explain`: one client's history."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from fed_app.reporting.client_history import (
    HISTORY_COLUMNS,
    History,
    compute_mean_signals,
    count_completed_rounds,
    describe_decisions,
    describe_peers,
    describe_return,
    format_history_rows,
    read_histories,
)
from fed_app.reporting.labels import escape_text, format_client
from fed_app.reporting.operator_summary import describe_changes
from fed_app.storage.node_names import find_client, read_names
from fed_app.storage.run_directory import RunDirectory

SIGNAL_ROUND_COUNT = 6
SIGNALS_CAPTION = (
    "How much each signal raised the round's log-likelihood ratio of attacker to honest client, "
    "compared with typical values. The mean is over the flagged rounds, if there are any."
)


def explain_client(path: Path, id_or_name: str) -> Iterator[str | Table]:
    """Yield the lines and tables about one client of the run in `path`, which may be running."""
    run_directory = RunDirectory(path.expanduser().resolve())
    run_directory.check_holds_run()
    client, names = find_client(run_directory, id_or_name), read_names(run_directory)
    scenario, last_round = run_directory.scenario, count_completed_rounds(run_directory)
    history = read_histories(run_directory, [client], last_round)[client]
    yield (
        f"Client {format_client(client, names)}, after round {last_round} of {scenario.rounds} "
        f"({scenario.defense.name}, {scenario.defense.mode} mode)"
    )
    yield f"Status: {describe_return(client, history, scenario)}"
    if history:
        yield f"Decisions: {describe_decisions(history)}"
        yield f"Correlates with: {describe_peers(history, names) or 'not recorded'}"
    yield from describe_changes(run_directory, client=client)
    if history:
        yield _build_table(HISTORY_COLUMNS, format_history_rows(history))
    if any(entry.signals for entry in history):
        yield SIGNALS_CAPTION
        yield _build_signals_table(history)


def _build_signals_table(history: History) -> Table:
    latest = [entry for entry in history if entry.signals][-SIGNAL_ROUND_COUNT:]
    rows = [
        [
            escape_text(code),
            f"{mean:+.1f}",
            *(f"{entry.signals[code]:+.1f}" if code in entry.signals else "" for entry in latest),
        ]
        for code, mean in sorted(compute_mean_signals(history).items(), key=lambda item: -item[1])
    ]
    return _build_table(["Signal", "Mean", *(f"Round {entry.round}" for entry in latest)], rows)


def _build_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
