"""Shows a run's or a sweep's progress, which it reads from the run directories."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fed_app.reporting.summaries import (
    describe_columns,
    describe_round,
    describe_stalls,
    is_stalled,
)
from fed_app.storage.data_record import read_data_record
from fed_app.storage.run_directory import RunDirectory
from fed_app.storage.status import RunState

ProgressPrinter = Callable[[], None]


@contextmanager
def _show_progress_bar(console: Console, unit: str, total: int) -> Iterator[Callable[[int], None]]:
    columns = BarColumn(), MofNCompleteColumn(), TextColumn(unit), TimeElapsedColumn()
    live = console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not live) as progress:
        task = progress.add_task(unit, total=total)
        yield lambda done: progress.update(task, completed=done)


def _make_column_printer(console: Console) -> Callable[[RunDirectory], None]:
    """Return a function that prints a run's dataset columns, once per distinct set of columns."""
    printed = {""}

    def print_columns(run_directory: RunDirectory) -> None:
        if (text := "\n".join(describe_columns(read_data_record(run_directory)))) not in printed:
            console.print(text)
            printed.add(text)

    return print_columns


@contextmanager
def watch_run(console: Console, run_directory: RunDirectory) -> Iterator[ProgressPrinter]:
    """Yield a function that prints the rounds that have ended since its last call."""
    scenario, print_columns = run_directory.scenario, _make_column_printer(console)
    printed_count = initial_count = len(run_directory.read_rounds())
    with _show_progress_bar(console, "rounds", scenario.rounds) as set_completed:

        def print_progress() -> None:
            nonlocal printed_count
            rows = run_directory.read_rounds()[printed_count:]
            if printed_count == initial_count:
                print_columns(run_directory)
            for row in rows:
                has_attackers = scenario.has_attackers_by(row["round"])
                console.print(describe_round(row, has_attackers=has_attackers))
                if is_stalled(row):
                    console.print(f"Warning: {describe_stalls([row['round']])}")
                printed_count += 1
            set_completed(printed_count)

        yield print_progress


@contextmanager
def watch_sweep(
    console: Console, run_directories: Iterable[RunDirectory]
) -> Iterator[ProgressPrinter]:
    """Yield a function that prints the finished runs and the estimated remaining time."""
    waiting = deque(
        (run_directory, _estimate_work(run_directory))
        for run_directory in run_directories
        if not run_directory.finished
    )
    total, remaining_work = len(waiting), sum(work for _, work in waiting)
    estimator, print_columns = _RateEstimator(), _make_column_printer(console)
    with _show_progress_bar(console, "runs", total) as set_completed:

        def print_progress() -> None:
            nonlocal remaining_work
            while waiting and waiting[0][0].read_status().state is not RunState.WAITING:
                run_directory, work = waiting.popleft()
                remaining_work -= work
                line = f"[{total - len(waiting)}/{total}] {run_directory.path.name}"
                print_columns(run_directory)
                if stalled_rounds := [
                    row["round"] for row in run_directory.read_rounds() if is_stalled(row)
                ]:
                    console.print(f"{line} warning: {describe_stalls(stalled_rounds)}")
                if not run_directory.finished:
                    console.print(f"{line} failed: {run_directory.error}")
                    continue
                remaining = timedelta(seconds=round(estimator.update_rate(work) * remaining_work))
                console.print(f"{line} finished" + f", about {remaining} left" * bool(waiting))
            set_completed(total - len(waiting))

        yield print_progress


class _RateEstimator:
    """Estimates seconds per unit of `_estimate_work`.

    The first run's duration includes start-up, so it is used only for the first estimate.
    """

    def __init__(self) -> None:
        self._start_time, self._total_work, self._is_warmed_up = time.monotonic(), 0.0, False

    def update_rate(self, work: float) -> float:
        """Add a finished run's `work`, and return the mean seconds per unit of work."""
        self._total_work += work
        rate = (time.monotonic() - self._start_time) / self._total_work
        if not self._is_warmed_up:
            self._start_time, self._total_work, self._is_warmed_up = time.monotonic(), 0.0, True
        return rate


def _estimate_work(run_directory: RunDirectory) -> float:
    """Return the number of passes over the data, which is roughly proportional to run time."""
    scenario = run_directory.scenario
    attack_passes = scenario.adversarial.rate * scenario.adversarial.training_step_count
    passes = scenario.train.epochs * (1 + attack_passes)
    return scenario.rounds * scenario.participation * passes
