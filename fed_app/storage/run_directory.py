"""The files of a run directory, and how they are created, written and read."""

import csv
import json
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from fed_app.config.scenario import Scenario
from fed_app.config.settings import flatten_tables, read_toml, to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.storage import provenance
from fed_app.storage.file_writing import FORMULA_ESCAPE, format_csv_line, write_atomically
from fed_app.storage.status import ErrorKind, RunState, RunStatus

FORMAT_VERSION = 2

SCENARIO_FILE = "scenario.toml"
DATASET_FILE = "dataset.json"
ROUNDS_FILE = "rounds.csv"
CLIENTS_FILE = "clients.csv"
DECISIONS_FILE = "decisions.jsonl"
CHANGES_FILE = "changes.csv"
NAMES_FILE = "names.csv"
HISTORY_DIRECTORY = "history"
CHECKPOINT_FILE = "checkpoint.npz"
MODEL_FILE = "model.pt"
EVIDENCE_FILE = "evidence.npz"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
FIGURES_DIRECTORY = "figures"
REPLIES_DIRECTORY = "replies"
ERROR_FILE = "error.txt"
ERROR_KIND_FILE = "error.json"
LOG_FILE = "flower.log"
RESULTS_FILE = "results.csv"


def check_format(version: int, source: Path) -> None:
    """Raise if `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise FedwardError(
            f"{source} has format {version}. Upgrade Fedward, which reads {FORMAT_VERSION}."
        )


@dataclass(frozen=True)
class RunDirectory:
    """A run's files. The run is finished once `summary.json`, which is written last, exists."""

    path: Path

    @classmethod
    def claim_for_scenario(
        cls, scenario: Scenario, out: Path | None, *, resume: bool = False
    ) -> RunDirectory:
        """Initialize `out` for `scenario`, or a new directory under `runs` if `out` is None."""
        if resume and out is None:
            raise FedwardError("To resume, name the run directory with --out.")
        run_directory = cls((out or _create_timestamped_directory()).expanduser().resolve())
        if resume and (run_directory.path / SCENARIO_FILE).exists():
            run_directory.check_holds_run()
            run_directory._check_same_scenario(scenario)
            run_directory._restrict_access()
            return run_directory
        run_directory.path.mkdir(parents=True, exist_ok=True)
        names = {file.name for file in run_directory.path.iterdir()} - {f"{SCENARIO_FILE}.partial"}
        holds_run = SCENARIO_FILE in names and not run_directory._find_foreign_files()
        failed_before_round_1 = (
            holds_run
            and ERROR_FILE in names
            and names <= {SCENARIO_FILE, DATASET_FILE, ERROR_FILE, ERROR_KIND_FILE, LOG_FILE}
        )
        if names and not failed_before_round_1:
            resume_hint = ", or add --resume to continue its run" if holds_run else ""
            raise FedwardError(
                f"{run_directory.path} is not empty. Choose another directory{resume_hint}."
            )
        (run_directory.path / DATASET_FILE).unlink(missing_ok=True)
        run_directory.write_scenario(scenario)
        return run_directory

    def write_scenario(self, scenario: Scenario) -> None:
        """Save every setting of `scenario`."""
        with write_atomically(self.path / SCENARIO_FILE) as file:
            tomli_w.dump(scenario.model_dump(by_alias=True), file)

    def has_results(self) -> bool:
        """Return whether the directory contains a run's summary or checkpoint."""
        has_summary = provenance.has_json_keys(
            self.path / SUMMARY_FILE, "format", "round", "versions"
        )
        return has_summary or provenance.is_checkpoint(self.path / CHECKPOINT_FILE)

    def check_holds_run(self) -> None:
        """Raise if the directory is not a run directory, to avoid overwriting user files."""
        if not (self.path / SCENARIO_FILE).exists():
            raise FedwardError(f"There is no run in {self.path}: it has no {SCENARIO_FILE}.")
        if names := self._find_foreign_files():
            raise FedwardError(
                f"There is no run in {self.path}: {', '.join(names)} there is damaged or was not "
                "written by Fedward. To start a run, choose a new or empty output directory."
            )

    def _find_foreign_files(self) -> list[str]:
        """Return the names of files that have a run file's name but not its format."""
        if self.has_results():
            return []
        checks: dict[str, Callable[[Path], bool]] = {
            SCENARIO_FILE: provenance.is_complete_scenario,
            DATASET_FILE: lambda path: provenance.has_json_keys(
                path, "fingerprint", "label_column"
            ),
            ROUNDS_FILE: lambda path: provenance.has_header(
                path, "round,accuracy,f1,loss,train_loss,"
            ),
            CLIENTS_FILE: lambda path: provenance.has_header(
                path, "round,client,role,excluded,weight,"
            ),
            REPORT_FILE: provenance.is_report,
            FIGURES_DIRECTORY: lambda path: provenance.is_report(path.with_name(REPORT_FILE)),
            **dict.fromkeys(
                [CHECKPOINT_FILE, MODEL_FILE, EVIDENCE_FILE, SUMMARY_FILE], lambda path: False
            ),
        }
        paths = {name: self.path / name for name in checks}
        return [name for name, path in paths.items() if path.exists() and not checks[name](path)]

    def _restrict_access(self) -> None:
        """Set mode 0600 on files with client data, which format 1 wrote world-readable."""
        for name in (
            CHECKPOINT_FILE,
            f"{CHECKPOINT_FILE}.partial",
            EVIDENCE_FILE,
            f"{EVIDENCE_FILE}.partial",
        ):
            path = self.path / name
            if path.is_file(follow_symlinks=False) and path.stat().st_uid == os.geteuid():
                path.chmod(0o600)

    def _check_same_scenario(self, scenario: Scenario) -> None:
        saved, requested = to_settings(self.scenario), to_settings(scenario)
        changes = [
            f"{key} is {saved[key]!r} there, not {value!r}"
            for key, value in requested.items()
            if value != saved[key]
        ]
        if changes:
            raise FedwardError(f"{self.path} holds another scenario: {'; '.join(changes)}.")

    @property
    def scenario(self) -> Scenario:
        if not (self.path / SCENARIO_FILE).exists():
            raise FedwardError(f"{self.path} is not a run directory: it has no {SCENARIO_FILE}.")
        return to_scenario(flatten_tables(read_toml(self.path / SCENARIO_FILE)))

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY_FILE).exists()

    @property
    def error(self) -> str:
        """The last attempt's error message, or an empty string."""
        path = self.path / ERROR_FILE
        return path.read_text(encoding="utf-8") if path.exists() else ""

    def read_status(self) -> RunStatus:
        """Return the run's state and, if it failed, the error's kind and message."""
        if self.finished:
            return RunStatus(RunState.FINISHED)
        if not (self.path / ERROR_FILE).exists():
            return RunStatus(RunState.WAITING)
        try:
            kind = ErrorKind(json.loads((self.path / ERROR_KIND_FILE).read_bytes())["kind"])
        except FileNotFoundError, KeyError, TypeError, ValueError:
            kind = None
        return RunStatus(RunState.FAILED, kind, self.error)

    def write_error(self, kind: ErrorKind, message: str) -> None:
        """Mark the run as failed. `error.txt` is the marker, so it is written last."""
        with write_atomically(self.path / ERROR_KIND_FILE) as file:
            file.write(json.dumps({"kind": kind}).encode())
        with write_atomically(self.path / ERROR_FILE) as file:
            file.write(message.encode(errors="replace"))

    def clear_error(self) -> None:
        """Remove the last attempt's error, which returns a failed run to the waiting state."""
        for name in ERROR_FILE, ERROR_KIND_FILE:
            (self.path / name).unlink(missing_ok=True)

    @property
    def resume_command(self) -> str:
        return shlex.join(["fedward", "run", "--resume", "--out", str(self.path)])

    def get_summary_path(self, last_round: int) -> Path:
        """Return the path that holds the summary of round `last_round` after an extension."""
        return self.path / f"summary-{last_round}.json"

    def describe_cancellation(self) -> str:
        """Return instructions to revert a `rounds` increase with no committed round, or ""."""
        last_round = len(self.read_rounds()) if any(self.path.glob("summary-*.json")) else 0
        if not self.get_summary_path(last_round).exists():
            return ""
        return f"\nTo restore the finished run, resume with rounds={last_round}."

    def read_summary(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        if not self.finished:
            raise FedwardError(
                f"{self.path} holds no finished run. If one was interrupted there, "
                f"continue it with: {self.resume_command}{self.describe_cancellation()}"
            )
        summary: dict[str, Any] = json.loads((self.path / SUMMARY_FILE).read_bytes())
        check_format(summary["format"], self.path)
        return summary

    def read_rounds(self) -> list[dict[str, Any]]:
        """Return the complete rows of `rounds.csv` as numbers, with None for empty cells."""
        path = self.path / ROUNDS_FILE
        # Text after the last newline is a partially written row.
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [
            {column: json.loads(cell or "null") for column, cell in row.items()}
            for row in csv.DictReader(lines)
        ]

    def read_clients(self, up_to: int) -> Iterator[dict[str, str]]:
        """Yield the rows of `clients.csv` through round `up_to`, as unescaped strings."""
        if not (self.path / CLIENTS_FILE).exists():
            return
        with (self.path / CLIENTS_FILE).open(
            encoding="utf-8", errors="replace", newline=""
        ) as file:
            for row in csv.DictReader(file):
                # A partially written row has None in its last columns.
                if None not in row.values() and int(row["round"]) <= up_to:
                    yield {column: FORMULA_ESCAPE.sub("", cell) for column, cell in row.items()}

    def read_table(self, name: str, columns: Sequence[str]) -> list[list[str]]:
        """Return the unescaped rows of the small table `name`, or none if it does not exist."""
        if not (path := self.path / name).exists():
            return []
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            try:
                rows = list(filter(None, csv.reader(file)))
            except csv.Error as error:
                raise FedwardError(f"Cannot read {path}: {error}") from error
        if rows[:1] != [list(columns)] or any(len(row) != len(columns) for row in rows):
            raise FedwardError(f"Cannot read {path}: expected the columns {','.join(columns)}.")
        return [[FORMULA_ESCAPE.sub("", cell) for cell in row] for row in rows[1:]]

    def write_table(self, name: str, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
        """Replace the table `name` atomically."""
        with write_atomically(self.path / name) as file:
            file.writelines(map(format_csv_line, [columns, *rows]))


def _create_timestamped_directory() -> Path:
    timestamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        path = Path("runs", timestamp if attempt == 1 else f"{timestamp}_{attempt}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path
