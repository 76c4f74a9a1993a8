"""Fedward from Python, for notebooks: run a scenario, and load results as DataFrames."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fed_app.config.settings import flatten_tables, resolve_data_path
from fed_app.reporting.events import check_tensorboard_installed, watch_events
from fed_app.reporting.summaries import describe_stalls
from fed_app.simulation.runner import complete_run, prepare_run
from fed_app.storage.results import Run, load_run, load_sweep

__all__ = ["Run", "load_run", "load_sweep", "run", "write_report"]


def run(
    scenario: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    workers: int | None = None,
    tensorboard: bool = False,
) -> Run:
    """Execute a scenario as `fedward run` does, and return its results.

    `scenario` is a preset's name or a TOML file, by default `demo`. `settings` overrides it, as in
    `{"defense.name": "fedavg"}`. With `resume`, a higher `rounds` extends the run in `out`.
    `tensorboard` writes each round's metrics as TensorBoard events.
    Raises `FedwardError` if the scenario is invalid or the run fails.
    """
    if tensorboard:
        check_tensorboard_installed()
    overrides = {
        key: str(value) if isinstance(value, Path) else value
        for key, value in flatten_tables(settings or {}).items()
    }
    run_directory = prepare_run(
        None if scenario is None else str(scenario),
        resolve_data_path(overrides, Path.cwd()),
        None if out is None else Path(out),
        resume,
    )
    with watch_events([run_directory], enabled=tensorboard) as on_poll:
        complete_run(run_directory, workers, on_poll)
    result = load_run(run_directory.path)
    if stalled_rounds := result.summary.get("stalled_rounds"):
        warnings.warn(describe_stalls(stalled_rounds), RuntimeWarning, stacklevel=2)
    return result


def write_report(path: str | Path, *, paper: bool = False, tensorboard: bool = False) -> Path:
    """Write the report of a run or sweep directory as `fedward report` does; return its path.

    `paper` adds the figures as PDF and SVG, and the tables as LaTeX and Markdown. `tensorboard`
    adds each run's TensorBoard events.
    """
    # Imported here, since it loads Matplotlib.
    from fed_app.reporting import report

    return report.write_report(Path(path), paper=paper, tensorboard=tensorboard)
