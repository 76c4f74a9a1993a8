"""Loads run and sweep results as pandas DataFrames."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fed_app.config.scenario import Scenario
from fed_app.config.settings import DEFAULTS
from fed_app.errors import FedwardError
from fed_app.storage.file_writing import FORMULA_ESCAPE
from fed_app.storage.run_directory import CLIENTS_FILE, RESULTS_FILE, ROUNDS_FILE, RunDirectory
from fed_app.storage.summary_metrics import HISTORY_METRICS, read_complete_summary
from fed_app.storage.sweep_results import RUNS_DIRECTORY


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run. `rounds` holds `rounds.csv`, and `clients` holds `clients.csv`."""

    path: Path
    scenario: Scenario
    summary: dict[str, Any]
    rounds: pd.DataFrame
    clients: pd.DataFrame


def load_run(path: str | Path) -> Run:
    """Read the directory of a finished run."""
    run_directory = RunDirectory(Path(path).expanduser())
    scenario, summary = run_directory.scenario, read_complete_summary(run_directory)
    clients = _read_csv(run_directory.path / CLIENTS_FILE, "client", "role", "reason", "declared")
    return Run(
        run_directory.path, scenario, summary, _read_csv(run_directory.path / ROUNDS_FILE), clients
    )


def load_sweep(path: str | Path) -> pd.DataFrame:
    """Read a sweep's `results.csv`, or the one in a sweep directory: one row per run."""
    path = Path(path).expanduser()
    table = path / RESULTS_FILE if path.is_dir() else path
    if not table.exists():
        raise FedwardError(f"{path} is not a sweep directory: it has no {RESULTS_FILE}.")
    # An empty setting, such as no `data.path`, is read as an empty string and not as NaN.
    text_settings = [key for key, default in DEFAULTS.items() if type(default) is str]
    results = _read_csv(table, "run", "case", "error", *text_settings)
    if {"run", "error"} <= set(results) and not set(HISTORY_METRICS) & set(results):
        _insert_history_metrics(results, table.with_name(RUNS_DIRECTORY))
    return results


def _insert_history_metrics(results: pd.DataFrame, runs_path: Path) -> None:
    """Add `HISTORY_METRICS` to an earlier release's table, from the runs in `runs_path`."""
    run_directories = [RunDirectory(runs_path / name) for name in results["run"]]
    summaries = [
        read_complete_summary(run_directory) if is_finished and run_directory.finished else {}
        for run_directory, is_finished in zip(
            run_directories, results["status"] == "finished", strict=True
        )
    ]
    for key in HISTORY_METRICS:
        values = pd.Series([summary.get(key) for summary in summaries], dtype=float)
        results.insert(list(results).index("error"), key, values)


def list_setting_columns(results: pd.DataFrame) -> list[str]:
    """Return the setting columns of `results`, except `seed`."""
    return list(results.columns[2 : list(results.columns).index("status")].drop("seed"))


def list_varied_settings(results: pd.DataFrame) -> list[str]:
    """Return the columns of `results` that distinguish its runs, except `seed`."""
    settings = list_setting_columns(results)
    # Settings that are constant within each case are represented by the `case` column.
    varies = results.groupby("case")[settings].nunique().max() > 1
    return ["case"] * (results["case"].nunique() > 1) + [key for key in settings if varies[key]]


def aggregate_over_seeds(results: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """The mean, standard deviation and count of each metric, over the seeds of finished runs."""
    keys = list_varied_settings(results) or ["defense.name"]
    finished = results[results["status"] == "finished"]
    return finished.groupby(keys, sort=False)[metrics].agg(["mean", "std", "count"])


def is_attack_free(runs: pd.DataFrame) -> bool:
    """Return whether `runs` had no attackers, so that their ASR is the clean baseline."""
    return bool(runs["overall_recall"].isna().all())


def _read_csv(path: Path, *text_columns: str) -> pd.DataFrame:
    # Parse only empty cells as NaN, since "None" and "NA" are valid case names.
    table = pd.read_csv(
        path, dtype=dict.fromkeys(text_columns, str), keep_default_na=False, na_values=[""]
    )
    for column in table.columns.intersection(text_columns):
        table[column] = table[column].fillna("").str.replace(FORMULA_ESCAPE, "", regex=True)
    return table
