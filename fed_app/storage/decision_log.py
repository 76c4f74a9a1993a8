"""`decisions.jsonl`: one line per round, with the evidence behind the rows of `clients.csv`."""

import os
import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from fed_app.errors import FedwardError
from fed_app.storage.run_directory import DECISIONS_FILE, RunDirectory

# In monitor mode, these prefixes mark the part of a reason in `clients.csv` that had no effect.
WOULD_EXCLUDE, WOULD_APPLY = "would_exclude: ", "would_apply: "
# The reasons of a deployed node that sent no reply.
NO_REPLY = "no reply in time"
OFFLINE = "went offline"
FLAGGED_DECISIONS = ("excluded", "would exclude")
_ROUND_PATTERN = re.compile(rb'\{"round":(\d+)')


class TriggerRecord(BaseModel, frozen=True):
    """A pattern that sets the flat `indices` of an input of `shape` to `values`."""

    target: int = Field(ge=0)
    shape: tuple[int, ...]
    indices: tuple[int, ...]
    values: tuple[float, ...]

    @model_validator(mode="after")
    def _check_indices(self) -> Self:
        size = prod(self.shape)
        if len(self.indices) != len(self.values) or not all(0 <= i < size for i in self.indices):
            raise ValueError("indices must match values and shape")
        return self


class ClientEvidence(BaseModel, frozen=True):
    """The fields of a `ClientVerdict`. `signals` follows `RoundDecisions.signal_codes`."""

    signals: tuple[float, ...] = ()
    peers: dict[str, float] = Field(default_factory=dict)
    rounds_to_return: int | None = None


class RoundDecisions(BaseModel, frozen=True):
    """A round's line. `unseen_nodes` are the trusted and blocked ids that have never connected."""

    round: int
    note: str = ""
    unseen_nodes: tuple[str, ...] = ()
    triggers: tuple[TriggerRecord, ...] = ()
    signal_codes: tuple[str, ...] = ()
    clients: dict[str, ClientEvidence] = Field(default_factory=dict)


def get_decision(row: Mapping[str, str]) -> str:
    """Return "kept", "absent" or one of `FLAGGED_DECISIONS` for a `row` of `clients.csv`."""
    if row["excluded"] == "True":
        return "absent" if row["reason"] in (NO_REPLY, OFFLINE) else "excluded"
    return "would exclude" if row["reason"].startswith(WOULD_EXCLUDE) else "kept"


def append_decisions(run_directory: RunDirectory, decisions: RoundDecisions) -> None:
    """Append a line. The file has mode 0600, since triggers derive from the server's samples."""
    with open(run_directory.path / DECISIONS_FILE, "ab", opener=_open_private) as file:
        file.write(decisions.model_dump_json(exclude_defaults=True).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def truncate_decisions(run_directory: RunDirectory, last_round: int) -> None:
    """Delete the lines after `last_round`, and a partially written line."""
    path = run_directory.path / DECISIONS_FILE
    if path.exists():
        length = sum(map(len, _read_lines(run_directory, last_round)))
        if length < path.stat().st_size:
            with open(path, "r+b", opener=_open_private) as file:
                file.truncate(length)


def read_decisions(
    run_directory: RunDirectory, last_round: int, first_round: int = 1
) -> Iterator[RoundDecisions]:
    """Yield the recorded rounds in the range. Earlier releases recorded none."""
    for line in _read_lines(run_directory, last_round):
        if _parse_round(line) >= first_round:
            try:
                yield RoundDecisions.model_validate_json(line)
            except ValidationError as error:
                path = run_directory.path / DECISIONS_FILE
                raise FedwardError(f"Cannot read {path}: {error}") from error


def _read_lines(run_directory: RunDirectory, last_round: int) -> Iterator[bytes]:
    if os.access(path := run_directory.path / DECISIONS_FILE, os.R_OK):
        with path.open("rb") as file:
            for line in file:
                if not (line.endswith(b"\n") and 0 < _parse_round(line) <= last_round):
                    return
                yield line


def _parse_round(line: bytes) -> int:
    return int(match[1]) if (match := _ROUND_PATTERN.match(line)) else 0


def _open_private(name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW, 0o600)
