"""A run that is interrupted at any write resumes to the result of an uninterrupted run."""

import csv
import errno
import os
import shutil
from itertools import count

import pytest

from fed_app.config.components import DEFENSES
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.storage import checkpoints
from fed_app.storage.history import list_past_rounds
from fed_app.storage.run_directory import (
    CHECKPOINT_FILE,
    CLIENTS_FILE,
    DECISIONS_FILE,
    ROUNDS_FILE,
    RunDirectory,
)

APPENDED_FILES = (DECISIONS_FILE, CLIENTS_FILE, ROUNDS_FILE)
# 1 data record + 3 rounds × (APPENDED_FILES + checkpoint + history) + model, evidence and summary.
WRITE_COUNT = 19
LAST_ROUND_INDEX = 11


@pytest.fixture
def snapshot_recorder(tiny_settings, run_in_process, tmp_path, monkeypatch):
    """A function that executes a run and returns its path and a snapshot from each `fsync`."""

    def record_snapshots(overrides=None):
        run_directory = RunDirectory.claim_for_scenario(
            to_scenario(tiny_settings | (overrides or {})), tmp_path / "uninterrupted"
        )
        snapshots = []

        def take_snapshot(_):
            snapshots.append(
                RunDirectory(shutil.copytree(run_directory.path, tmp_path / str(len(snapshots))))
            )

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", take_snapshot)
            run_in_process(run_directory)
        assert len(snapshots) == WRITE_COUNT
        return run_directory.path, snapshots

    return record_snapshots


@pytest.mark.parametrize("is_partial_write", [False, True])
def test_resume_after_kill_at_any_write_matches_uninterrupted_run(
    snapshot_recorder, run_in_process, read_results, is_partial_write
):
    uninterrupted, snapshots = snapshot_recorder()
    for index, run_directory in enumerate(snapshots):
        if is_partial_write:
            partial = next(run_directory.path.rglob("*.partial"), None)
            written = partial or run_directory.path / APPENDED_FILES[(index - 1) % 5]
            os.truncate(written, written.stat().st_size - 9)
        assert not run_directory.finished
        run_in_process(run_directory)
        assert read_results(run_directory.path) == read_results(uninterrupted), index
        assert not list(run_directory.path.rglob("*.partial"))
        assert list(list_past_rounds(run_directory)) == [1, 2, 3]
        decisions = (path / DECISIONS_FILE for path in (run_directory.path, uninterrupted))
        assert len({path.read_bytes() for path in decisions}) == 1


@pytest.mark.parametrize("defense", DEFENSES)
def test_resume_restores_state_of_every_defense(
    snapshot_recorder, run_in_process, read_results, defense_settings
):
    uninterrupted, snapshots = snapshot_recorder(defense_settings)
    in_last_round = snapshots[LAST_ROUND_INDEX]
    assert checkpoints.recover_checkpoint(in_last_round).round == 2
    run_in_process(in_last_round)
    assert read_results(in_last_round.path) == read_results(uninterrupted)


def test_final_checkpoint_contains_no_client_updates(snapshot_recorder):
    uninterrupted, snapshots = snapshot_recorder(
        {"defense.name": "layer-ad", "defense.anchor-samples": 0}
    )
    running, finished = (
        checkpoints.recover_checkpoint(run).defense
        for run in (snapshots[LAST_ROUND_INDEX], RunDirectory(uninterrupted))
    )
    assert len(running["rollback.totals"]) > len(finished.get("rollback.totals", ())) == 0
    # No other array is as large as one client's update.
    assert max(array.size for array in finished.values()) < running["rollback.totals"][0].size


def test_resume_after_full_disk_at_any_write_matches_uninterrupted_run(
    snapshot_recorder, tiny_settings, run_in_process, read_results, tmp_path, monkeypatch
):
    uninterrupted, _ = snapshot_recorder()
    for failure_index in range(WRITE_COUNT):

        def fail_fsync(descriptor, writes=count(), failure_index=failure_index):  # noqa: B008
            if next(writes) >= failure_index:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - 9)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        run_directory = RunDirectory.claim_for_scenario(
            to_scenario(tiny_settings), tmp_path / f"full-{failure_index}"
        )
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
            patch.setattr(os, "fsync", fail_fsync)
            run_in_process(run_directory)
        run_in_process(run_directory)
        assert read_results(run_directory.path) == read_results(uninterrupted), failure_index


@pytest.mark.parametrize("name", [CHECKPOINT_FILE, CLIENTS_FILE, ROUNDS_FILE])
def test_recover_checkpoint_rejects_truncated_file(snapshot_recorder, name):
    run_directory = snapshot_recorder()[1][LAST_ROUND_INDEX]
    os.truncate(run_directory.path / name, 100)
    with pytest.raises(FedwardError, match="Cannot resume"):
        checkpoints.recover_checkpoint(run_directory)


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@SUM(A1)", "'=1", 'a,"b"\nc', "a\rb", "\r=1"]
)
def test_commit_round_escapes_client_text_reversibly(text, tmp_path):
    run_directory = RunDirectory(tmp_path)
    client = {"round": 1, "client": "0", "score": -1.5, "reason": text}
    checkpoints.commit_round(
        run_directory, checkpoints.Checkpoint(1, {}, {}, {}), {"round": 1}, [client]
    )
    with (tmp_path / CLIENTS_FILE).open(newline="") as file:
        (written,) = csv.DictReader(file)
    assert written["reason"][0] not in "=+-@\r"
    assert written["score"] == "-1.5"
    assert [row["reason"] for row in run_directory.read_clients(1)] == [text]
