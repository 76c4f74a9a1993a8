"""Creates a new run from a past round of another run, which is only read."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from fed_app.config.scenario import Scenario
from fed_app.config.settings import to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.storage.changes import (
    ROLLBACK_KEY,
    Change,
    read_changes,
    save_scenario,
    write_changes,
)
from fed_app.storage.checkpoints import (
    Checkpoint,
    read_checkpoint,
    recover_checkpoint,
    write_checkpoint,
)
from fed_app.storage.file_writing import write_atomically
from fed_app.storage.history import list_past_rounds
from fed_app.storage.locking import lock_directory
from fed_app.storage.recorded_rounds import get_round_path
from fed_app.storage.round_ranges import format_rounds
from fed_app.storage.run_directory import (
    CHECKPOINT_FILE,
    CLIENTS_FILE,
    DATASET_FILE,
    DECISIONS_FILE,
    NAMES_FILE,
    ROUNDS_FILE,
    RunDirectory,
)


def roll_back_run(
    source: RunDirectory, server_round: int, out: Path, *, round_count: int | None = None
) -> RunDirectory:
    """Create the unfinished run `out`, which has completed `server_round` of `source`.

    `round_count` replaces the scenario's `rounds`. The run is assembled in a sibling directory and
    then renamed, so `out` is complete or absent.
    """
    source.check_holds_run()
    out = out.expanduser().resolve()
    if out.is_relative_to(source.path.resolve()):
        raise FedwardError(f"{out} is inside the original run, which a rollback does not change.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedwardError(f"{out} is not an empty directory. Choose another directory.")
    scenario = source.scenario
    if round_count is not None:
        if round_count <= server_round:
            raise FedwardError(
                f"--total-rounds is {round_count}, but must be above --round, {server_round}."
            )
        scenario = to_scenario(to_settings(scenario) | {"rounds": round_count})
    checkpoint = _load_round(source, server_round)
    staging = out.with_name(f".{out.name}.fedward-rollback")
    if staging.is_symlink():
        raise FedwardError(f"{staging} is a symbolic link. Remove it, or choose another directory.")
    staging.mkdir(parents=True, exist_ok=True)
    with lock_directory(staging):
        try:
            _clear_directory(staging)  # A killed rollback leaves its files here.
            _write_run(source, scenario, checkpoint, RunDirectory(staging))
            staging.rename(out)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
    return RunDirectory(out)


def _load_round(source: RunDirectory, server_round: int) -> Checkpoint | None:
    """Return the checkpoint of `server_round` with the run's secret, or None for round 0."""
    if server_round == 0:
        return None
    paths, latest_path = list_past_rounds(source), source.path / CHECKPOINT_FILE
    latest = read_checkpoint(latest_path) if latest_path.exists() else None
    if latest and latest.round == server_round:
        return latest
    if server_round not in paths:
        kept_rounds = sorted({0, *paths, latest.round if latest else 0})
        raise FedwardError(
            f"{source.path} has no model of round {server_round}. The kept rounds are "
            f"{format_rounds(kept_rounds)}, where 0 is the initial model. "
            "history-megabytes sets how many a run keeps."
        )
    return replace(read_checkpoint(paths[server_round]), secret=latest.secret if latest else b"")


def _write_run(
    source: RunDirectory, scenario: Scenario, checkpoint: Checkpoint | None, target: RunDirectory
) -> None:
    last_round = checkpoint.round if checkpoint else 0
    paths = [source.path / DATASET_FILE, source.path / NAMES_FILE]
    if checkpoint:
        # These files only grow, so a run in progress does not affect their first rounds.
        paths += [source.path / name for name in (ROUNDS_FILE, CLIENTS_FILE, DECISIONS_FILE)]
        paths += [path for number, path in list_past_rounds(source).items() if number <= last_round]
        if scenario.record_rounds:
            paths += [get_round_path(source, number + 1) for number in range(last_round)]
        with write_atomically(target.path / CHECKPOINT_FILE, private=True) as file:
            write_checkpoint(file, checkpoint)
    for path in paths:
        _copy_file(path, target.path / path.relative_to(source.path))
    recover_checkpoint(target)  # Truncates the copies to `last_round`.
    # Later changes stay in effect, so that a rollback does not unblock a node.
    changes = read_changes(source)
    origin = Change.create(last_round + 1, ROLLBACK_KEY, str(source.path), str(last_round))
    write_changes(target, [*changes, origin])
    target.write_scenario(scenario)
    save_scenario(target, scenario, last_round)


def _copy_file(source: Path, target: Path) -> None:
    """Copy `source` if it exists. A private file stays private, and a symbolic link is an error."""
    try:
        descriptor = os.open(source, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return
    target.parent.mkdir(exist_ok=True)
    is_private = not os.fstat(descriptor).st_mode & 0o077
    with (
        os.fdopen(descriptor, "rb") as original,
        write_atomically(target, private=is_private) as copy,
    ):
        shutil.copyfileobj(original, copy)


def _clear_directory(directory: Path) -> None:
    for path in directory.iterdir():
        if path.is_dir(follow_symlinks=False):
            shutil.rmtree(path)
        else:
            path.unlink()
