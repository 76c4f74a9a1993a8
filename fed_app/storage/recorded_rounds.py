"""The files of `record-rounds`: each round's global model, replies and true roles."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from fed_app.errors import FedwardError
from fed_app.storage.file_writing import write_atomically
from fed_app.storage.run_directory import (
    FORMAT_VERSION,
    REPLIES_DIRECTORY,
    RunDirectory,
    check_format,
)


@dataclass(frozen=True, eq=False)
class RecordedReply:
    """One client's reply, with its true role."""

    client: str
    role: str | None
    example_count: int
    metrics: dict[str, Any]
    arrays: list[NDArray[Any]]


@dataclass(frozen=True, eq=False)
class RecordedRound:
    """The model that the clients received in `round`, and their replies."""

    round: int
    global_arrays: list[NDArray[Any]]
    replies: list[RecordedReply]


def write_recorded_round(run_directory: RunDirectory, recorded: RecordedRound) -> None:
    """Write `recorded`, replacing the file of a round that a resume repeats."""
    header = {
        "format": FORMAT_VERSION,
        "array_count": len(recorded.global_arrays),
        "replies": [[r.client, r.role, r.example_count, r.metrics] for r in recorded.replies],
    }
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
    for index, array in enumerate(recorded.global_arrays):
        arrays[f"global.{index}"] = array
        arrays[f"replies.{index}"] = np.stack([reply.arrays[index] for reply in recorded.replies])
    path = get_round_path(run_directory, recorded.round)
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path, private=True) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_recorded_rounds(run_directory: RunDirectory) -> Iterator[RecordedRound]:
    """Yield the committed rounds in order, one in memory at a time."""
    if not run_directory.scenario.record_rounds:
        raise FedwardError(
            f"{run_directory.path} has no recorded rounds. Run it with --set record-rounds=true."
        )
    for row in run_directory.read_rounds():
        path = get_round_path(run_directory, row["round"])
        try:
            recorded = _read_round(path, row["round"])
        except (OSError, EOFError, BadZipFile, KeyError, ValueError) as error:
            raise FedwardError(f"Cannot read the recorded round {path}: {error}") from error
        yield recorded


def _read_round(path: Path, server_round: int) -> RecordedRound:
    with path.open("rb") as stream, np.load(stream) as file:
        header = json.loads(str(file["header"]))
        check_format(header["format"], path)
        indices = range(header["array_count"])
        stacks = [file[f"replies.{index}"] for index in indices]
        global_arrays = [file[f"global.{index}"] for index in indices]
    replies = [
        RecordedReply(client, role, count, metrics, [stack[row, ...] for stack in stacks])
        for row, (client, role, count, metrics) in enumerate(header["replies"])
    ]
    return RecordedRound(server_round, global_arrays, replies)


def get_round_path(run_directory: RunDirectory, server_round: int) -> Path:
    return run_directory.path / REPLIES_DIRECTORY / f"round-{server_round}.npz"
