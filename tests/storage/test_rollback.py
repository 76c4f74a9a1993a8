"""A rollback creates a consistent, resumable run, and only reads the original."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fed_app.api import load_run
from fed_app.errors import FedwardError
from fed_app.simulation.runner import prepare_run
from fed_app.storage.changes import read_changes
from fed_app.storage.history import list_past_rounds
from fed_app.storage.recorded_rounds import read_recorded_rounds
from fed_app.storage.rollback import roll_back_run
from fed_app.storage.run_directory import DECISIONS_FILE, MODEL_FILE, RunDirectory

# Forks a rollback for each n, and kills it at its nth write or rename, until one completes.
KILL_SCRIPT = """
import itertools, os, signal, sys
from pathlib import Path
from fed_app.storage.rollback import roll_back_run
from fed_app.storage.run_directory import RunDirectory

for index in itertools.count():
    if not os.fork():
        calls = itertools.count()
        def kill_before(function):
            def call(*arguments):
                if next(calls) == index:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)
            return call
        for name in "fsync", "replace", "rename", "truncate":
            setattr(os, name, kill_before(getattr(os, name)))
        roll_back_run(RunDirectory(Path(sys.argv[1])), 2, Path(sys.argv[2], str(index)))
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if status != -signal.SIGKILL:
        break
"""


@pytest.fixture(scope="module")
def original(start_run, tmp_path_factory):
    overrides = {"attack.share": 0.0, "record-rounds": True}
    return start_run(tmp_path_factory.mktemp("original"), overrides)


@pytest.mark.parametrize("last_round", [0, 1, 3])
def test_resumed_rollback_repeats_original(
    original, run_in_process, read_results, read_files, tmp_path, last_round
):
    expected_files = read_files(original.path)
    run = roll_back_run(original, last_round, tmp_path)
    assert not run.finished
    assert run.read_rounds() == original.read_rounds()[:last_round]
    assert list(run.read_clients(3)) == list(original.read_clients(last_round))
    assert list(list_past_rounds(run)) == list(range(1, last_round + 1))
    assert len(list(read_recorded_rounds(run))) == last_round
    run_in_process(prepare_run(None, {}, tmp_path, resume=True))
    assert read_results(tmp_path) == read_results(original.path)
    assert read_files(tmp_path)[Path(DECISIONS_FILE)] == expected_files[Path(DECISIONS_FILE)]
    assert read_files(original.path) == expected_files


def test_blocking_after_rollback_retrains_without_client(start_run, run_in_process, tmp_path):
    overrides = {"defense.name": "foolsgold", "attack.start": 2, "attack.share": 0.1}
    attacked = start_run(tmp_path / "attacked", overrides)
    (attacker,) = {row["client"] for row in attacked.read_clients(3) if row["role"] == "attacker"}
    clean = start_run(tmp_path / "clean", overrides | {"attack.start": 9})
    for run in attacked, clean:
        path = roll_back_run(run, 1, run.path.with_suffix(".new")).path
        run_in_process(prepare_run(None, {"defense.blocked-nodes": attacker}, path, resume=True))
        assert load_run(path).clients.query("client == @attacker")["round"].tolist() == [1]
    assert len({path.read_bytes() for path in tmp_path.glob(f"*.new/{MODEL_FILE}")}) == 1


def test_rollback_keeps_later_block_in_effect(start_run, run_in_process, tmp_path):
    run = start_run(tmp_path / "run", {"defense.name": "fedavg"}, last_round=2)
    run_in_process(prepare_run(None, {"defense.blocked-nodes": "3"}, run.path, resume=True))
    new_run = roll_back_run(run, 1, tmp_path / "new")
    assert new_run.scenario.defense.blocked_nodes == "3"
    assert [(change.round, *change[2:]) for change in read_changes(new_run)] == [
        (2, "rollback", str(run.path), "1"),
        (2, "defense.blocked-nodes", "", "3"),
    ]


def test_kill_at_any_write_loses_nothing(original, read_files, tmp_path, monkeypatch):
    expected_files = read_files(original.path)
    command = [sys.executable, "-c", KILL_SCRIPT, original.path, tmp_path]
    *kills, last = map(int, subprocess.check_output(command, text=True).split())
    assert (set(kills), last) == ({-signal.SIGKILL}, 0)
    assert len(kills) > 20
    assert read_files(original.path) == expected_files
    completed_files = read_files(tmp_path / str(len(kills)))
    del completed_files[Path("changes.csv")]  # It has the time of the rollback.
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for index in range(len(kills)):
        assert not (tmp_path / str(index)).exists()
        files = read_files(roll_back_run(original, 2, tmp_path / str(index)).path)
        del files[Path("changes.csv")]
        assert files == completed_files, index
    assert not list(tmp_path.glob(".*"))


def test_private_files_stay_private(original, tmp_path):
    path = roll_back_run(original, 2, tmp_path / "new").path
    for name in "checkpoint.npz", DECISIONS_FILE, "history/round-1.npz", "replies/round-1.npz":
        assert (path / name).stat().st_mode & 0o777 == 0o600


def test_missing_round_error_lists_kept_rounds(original, tmp_path):
    run = RunDirectory(original.path.copy(tmp_path / "run"))
    list_past_rounds(run)[2].unlink()
    with pytest.raises(FedwardError, match=r"no model of round 2\. The kept rounds are 0-1, 3,"):
        roll_back_run(run, 2, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [run.path]


def test_rollback_rejects_invalid_directories(original, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, message in (tmp_path, "not an empty"), (original.path / "new", "inside the original"):
        with pytest.raises(FedwardError, match=message):
            roll_back_run(original, 1, out)
    with pytest.raises(FedwardError, match="There is no run"):
        roll_back_run(RunDirectory(tmp_path), 1, tmp_path.with_suffix(".new"))


def test_rollback_does_not_copy_through_symbolic_link(original, tmp_path):
    run = RunDirectory(original.path.copy(tmp_path / "run"))
    (run.path / "names.csv").symlink_to(run.path / "rounds.csv")
    with pytest.raises(OSError, match=r"names\.csv"):
        roll_back_run(run, 1, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [run.path]


@pytest.mark.parametrize("fixtures", ["format-1", "format-2"])
def test_earlier_format_rolls_back_to_its_checkpoint(
    fixtures, run_in_process, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).with_name("format-1"))
    old_run = RunDirectory(Path(__file__).with_name(fixtures) / "unfinished")
    with pytest.raises(FedwardError, match="The kept rounds are 0, 2,"):
        roll_back_run(old_run, 1, tmp_path)
    roll_back_run(old_run, 2, tmp_path)
    overrides = {"model.name": "pooled_linear:build", "defense.mode": "monitor"}
    run_in_process(prepare_run(None, overrides, tmp_path, resume=True))
    assert load_run(tmp_path).rounds["would_exclude"].notna().tolist() == [False, False, True]
