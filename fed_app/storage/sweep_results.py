"""The layout of a sweep's directory, and the rows of its `results.csv`."""

import re
from pathlib import Path
from typing import Any

from fed_app.storage.checkpoints import TASK_METRICS
from fed_app.storage.provenance import has_header
from fed_app.storage.run_directory import RESULTS_FILE, RunDirectory
from fed_app.storage.status import RunState
from fed_app.storage.summary_metrics import HISTORY_METRICS, read_complete_summary

RUNS_DIRECTORY = "runs"
RUN_NAME = re.compile(r".+-[0-9a-f]{12}")
SWEEP_FILE = "sweep.toml"
RESULT_METRICS = (
    "accuracy",
    "f1",
    "loss",
    "train_loss",
    "asr",
    "robust_accuracy",
    "earliest_detection",
    "false_positives_at_detection",
    "overall_recall",
    "honest_excluded",
    "selection_accuracy",
    "false_alarm_rate",
    "anchor_samples",
    "total_seconds",
    *TASK_METRICS,
    *HISTORY_METRICS,
    "net_asr",
)


def is_sweep_directory(path: Path) -> bool:
    """Return whether `path` is a sweep directory, based on file contents and not names."""
    if not ((path / SWEEP_FILE).exists() and (path / RUNS_DIRECTORY).is_dir()):
        return False
    if (path / RESULTS_FILE).exists():
        return has_header(path / RESULTS_FILE, "run,case,seed,")
    return any(RUN_NAME.fullmatch(run.name) for run in (path / RUNS_DIRECTORY).iterdir())


def belongs_to_sweep(run_directory: RunDirectory) -> bool:
    """Return whether `run_directory` is one of the runs in a sweep directory."""
    runs_path = run_directory.path.parent
    return runs_path.name == RUNS_DIRECTORY and is_sweep_directory(runs_path.parent)


def read_result_row(run_directory: RunDirectory) -> dict[str, Any]:
    """Return the `status`, metric and `error` columns of a run's row in `results.csv`."""
    status = run_directory.read_status()
    summary = read_complete_summary(run_directory) if status.state is RunState.FINISHED else {}
    return {
        "status": status.state.value,
        **{key: summary.get(key) for key in RESULT_METRICS},
        "error": status.message,
    }
