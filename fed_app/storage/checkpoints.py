"""Commits each round atomically, so that an interrupted run resumes to the same result."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from fed_app.errors import FedwardError
from fed_app.storage.decision_log import RoundDecisions, append_decisions, truncate_decisions
from fed_app.storage.file_writing import format_csv_line, write_atomically
from fed_app.storage.migrations import add_missing_columns
from fed_app.storage.run_directory import (
    CHECKPOINT_FILE,
    CLIENTS_FILE,
    DECISIONS_FILE,
    FORMAT_VERSION,
    ROUNDS_FILE,
    RunDirectory,
    check_format,
)

Arrays = dict[str, NDArray[Any]]
Row = Mapping[str, Any]

MODEL_METRICS = ("accuracy", "f1", "loss", "train_loss", "asr", "robust_accuracy")
DETECTION_METRICS = ("true_positives", "false_positives", "recall", "attackers", "honest")
SELECTION_METRICS = ("right_selections", "false_alarms")
# Append new columns, so that existing column indices are stable and older CSV files can be padded.
TASK_METRICS = ("auc", "rmse", "r2", "prediction_shift")
MONITOR_METRICS = ("would_exclude", "would_exclude_attackers", "would_exclude_honest")
COLUMNS = {
    ROUNDS_FILE: (
        *("round", *MODEL_METRICS, *DETECTION_METRICS, *SELECTION_METRICS, "seconds"),
        *TASK_METRICS,
        *MONITOR_METRICS,
        "net_asr",
    ),
    CLIENTS_FILE: ("round", "client", "role", "excluded", "weight", "score", "reason", "declared"),
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The state required to resume a run, and the last correlation graph for the report."""

    round: int
    model: Arrays
    defense: Arrays
    graph: Arrays
    secret: bytes = b""  # Empty in a simulation, which uses only the scenario's seed.
    frozen_digest: str = ""  # SHA-256 of the frozen weights that `model` omits, or "".
    trigger_state: bytes = b""  # A simulated attack's trigger, if it is optimized across rounds.
    lengths: tuple[int, ...] = ()  # The bytes of each table in `COLUMNS` after this round.
    # The moving average of the global models, or empty if `ema-decay` is 0.
    average: Arrays = field(default_factory=dict)


SECTIONS = ("model", "defense", "graph", "average")
BYTE_FIELDS = ("secret", "trigger_state")


def commit_round(
    run_directory: RunDirectory,
    checkpoint: Checkpoint,
    metrics: Row,
    clients: Iterable[Row],
    decisions: RoundDecisions | None = None,
) -> None:
    """Append a round's records, then replace the checkpoint, which stores the CSV lengths.

    `rounds.csv` is appended to last, so its rows tell a concurrent reader what is complete.
    """
    add_missing_columns(run_directory.path / ROUNDS_FILE, COLUMNS[ROUNDS_FILE])
    if decisions:
        append_decisions(run_directory, decisions)
    _append_rows(run_directory.path / CLIENTS_FILE, clients)
    _append_rows(run_directory.path / ROUNDS_FILE, [metrics])
    with write_atomically(run_directory.path / CHECKPOINT_FILE, private=True) as file:
        write_checkpoint(file, replace(checkpoint, lengths=measure_tables(run_directory)))


def measure_tables(run_directory: RunDirectory) -> tuple[int, ...]:
    """Return the current lengths of the tables, for `Checkpoint.lengths`."""
    return tuple((run_directory.path / table).stat().st_size for table in COLUMNS)


def write_checkpoint(file: IO[bytes], checkpoint: Checkpoint) -> None:
    """Write `checkpoint` as an archive that needs no pickle."""
    arrays = {
        f"{section}/{name}": array
        for section in SECTIONS
        for name, array in getattr(checkpoint, section).items()
    }
    for name in BYTE_FIELDS:
        if value := getattr(checkpoint, name):
            arrays[name] = np.frombuffer(value, np.uint8)
    if checkpoint.frozen_digest:
        arrays["frozen_digest"] = np.array(checkpoint.frozen_digest)
    header = {"format": FORMAT_VERSION, "round": checkpoint.round, "lengths": checkpoint.lengths}
    np.savez(file, allow_pickle=False, **header, **arrays)  # type: ignore[arg-type]


def read_checkpoint(path: Path, sections: Collection[str] = SECTIONS) -> Checkpoint:
    """Read the checkpoint at `path`, of whose `SECTIONS` only `sections` are loaded."""
    skipped_prefixes = tuple(f"{section}/" for section in SECTIONS if section not in sections)
    with _explain_errors(path):
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            saved = {key: archive[key] for key in archive if not key.startswith(skipped_prefixes)}
        check_format(int(saved["format"]), path)
        last_round, lengths = int(saved["round"]), tuple(saved["lengths"].tolist())
    model, defense, graph, average = (
        _select_by_prefix(saved, f"{section}/") for section in SECTIONS
    )
    secret, trigger_state = (bytes(saved.get(name, b"")) for name in BYTE_FIELDS)
    frozen_digest = str(saved.get("frozen_digest", ""))
    return Checkpoint(
        last_round, model, defense, graph, secret, frozen_digest, trigger_state, lengths, average
    )


def recover_checkpoint(run_directory: RunDirectory) -> Checkpoint | None:
    """Return the last checkpoint or None, and truncate the records written after it."""
    path = run_directory.path / CHECKPOINT_FILE
    if not path.exists():
        for name in *COLUMNS, DECISIONS_FILE:
            (run_directory.path / name).unlink(missing_ok=True)
        return None
    checkpoint = read_checkpoint(path)
    with _explain_errors(path):
        # Measure by line count, since `add_missing_columns` can invalidate the stored byte length.
        rounds_length = _measure_lines(run_directory.path / ROUNDS_FILE, checkpoint.round + 1)
        _, clients_length = checkpoint.lengths
        for table, length in {ROUNDS_FILE: rounds_length, CLIENTS_FILE: clients_length}.items():
            if (run_directory.path / table).stat().st_size < length:
                raise ValueError(f"{table} is shorter than the checkpoint records")
            os.truncate(run_directory.path / table, length)
        truncate_decisions(run_directory, checkpoint.round)
    return checkpoint


@contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, EOFError, KeyError, OSError, ValueError) as error:
        raise FedwardError(f"Cannot resume from {path}: {error}") from error


def _measure_lines(path: Path, line_count: int) -> int:
    """Return the length in bytes of the first `line_count` lines, which must be complete."""
    lines = path.read_bytes().split(b"\n")[:-1]
    if len(lines) < line_count:
        raise ValueError(f"{path.name} is shorter than the checkpoint records")
    return sum(len(line) + 1 for line in lines[:line_count])


def _select_by_prefix(saved: Arrays, prefix: str) -> Arrays:
    return {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}


def _append_rows(path: Path, rows: Iterable[Row]) -> None:
    columns: Sequence[str] = COLUMNS[path.name]
    with path.open("ab") as file:
        if file.tell() == 0:
            file.write(format_csv_line(columns))
        file.writelines(
            format_csv_line(_round_float(row.get(column)) for column in columns) for row in rows
        )
        file.flush()
        os.fsync(file.fileno())


def _round_float(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
