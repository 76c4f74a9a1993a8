"""The mode and the trusted and blocked nodes can change on resume, and each change is recorded."""

import os

import pytest

from fed_app.api import load_run
from fed_app.errors import FedwardError
from fed_app.simulation.runner import prepare_run
from fed_app.storage.changes import read_changes
from fed_app.storage.checkpoints import recover_checkpoint
from fed_app.storage.run_directory import MODEL_FILE, RunDirectory

# With this much training, the attackers are detected from round 1.
MONITOR = {"data.partition": "iid", "train.lr": 0.2, "train.epochs": 4, "defense.mode": "monitor"}


@pytest.fixture(scope="module")
def monitored_path(start_run, tmp_path_factory):
    return start_run(tmp_path_factory.mktemp("run"), MONITOR | {"rounds": 4}, last_round=2).path


@pytest.fixture
def path(monitored_path, tmp_path):
    return monitored_path.copy(tmp_path / "run")


def resume_run(path, overrides):
    return prepare_run(None, overrides, path, resume=True)


def list_changes(path):
    return [(change.round, *change[2:]) for change in read_changes(RunDirectory(path))]


@pytest.mark.parametrize("name", ["layer-ad", "flame", "krum"])
def test_monitor_mode_trains_model_of_fedavg(start_run, tmp_path, name):
    overrides = MONITOR | {"attack.scale": 4.0, "defense.blocked-nodes": "0"}
    monitored = start_run(tmp_path / "a", overrides | {"defense.name": name})
    reference = start_run(
        tmp_path / "b", overrides | {"defense.name": "fedavg", "defense.mode": "enforce"}
    )
    assert (monitored.path / MODEL_FILE).read_bytes() == (reference.path / MODEL_FILE).read_bytes()
    run = load_run(monitored.path)
    is_flagged = run.clients["reason"].str.startswith("would_exclude: ")
    assert is_flagged.sum() == run.rounds["would_exclude"].sum() > 0
    assert not run.clients["excluded"].any()
    assert "0" not in set(run.clients["client"])


def test_resume_enforces_trusts_and_blocks(path, run_in_process):
    rows = list(RunDirectory(path).read_clients(2))[-8:]
    trusted, blocked, excluded = [row["client"] for row in rows if "would_exclude" in row["reason"]]
    controls = {"defense.trusted-nodes": trusted, "defense.blocked-nodes": blocked}
    run_in_process(resume_run(path, controls | {"defense.mode": "enforce"}))
    assert list_changes(path) == [
        (3, "defense.mode", "monitor", "enforce"),
        (3, "defense.trusted-nodes", "", trusted),
        (3, "defense.blocked-nodes", "", blocked),
    ]
    rows = load_run(path).clients.query("round == 3").set_index("client")
    assert blocked not in rows.index
    assert (rows["score"][trusted], rows["excluded"][trusted]) == (0, False)
    assert "contributions_rolled_back" in rows["reason"][excluded]
    assert trusted not in recover_checkpoint(RunDirectory(path)).defense["detector.suspects"]


def test_change_that_no_round_used_is_replaced(path):
    resume_run(path, {"defense.blocked-nodes": "1"})
    resume_run(path, {"defense.blocked-nodes": "3, 2"})
    assert list_changes(path) == [(3, "defense.blocked-nodes", "", "2,3")]
    resume_run(path, {"defense.blocked-nodes": ""})
    assert list_changes(path) == []


def test_resume_after_kill_during_change_matches_scenario(path, tmp_path, monkeypatch):
    snapshots = []
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "fsync", lambda _: snapshots.append(path.copy(tmp_path / str(len(snapshots))))
        )
        resume_run(path, {"defense.mode": "enforce"})
    assert [len(list_changes(snapshot)) for snapshot in snapshots] == [0, 1]
    for snapshot in snapshots:
        assert resume_run(snapshot, {}).scenario.defense.mode == "monitor"
        assert list_changes(snapshot) == []


def test_finished_run_changes_only_with_extension(path, run_in_process):
    run_in_process(RunDirectory(path))
    with pytest.raises(FedwardError, match="Also set a higher rounds"):
        resume_run(path, {"defense.mode": "enforce"})
    resume_run(path, {"defense.mode": "enforce", "rounds": 5})
    assert list_changes(path) == [(5, "defense.mode", "monitor", "enforce")]
    restored = resume_run(path, {"rounds": 4})
    assert (restored.finished, restored.scenario.defense.mode) == (True, "monitor")
    assert list_changes(path) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"defense.blocked-nodes": "8"}, "ids are 0 to 7"),
        ({"defense.blocked-nodes": "01"}, "has '01'"),
        ({"defense.trusted-nodes": "1 2"}, "has '1 2'"),
        ({"defense.blocked-nodes": "0,1,2,3,4,5,6,7"}, "leaves no client"),
        ({"defense.blocked-nodes": "1", "defense.trusted-nodes": "2,1"}, "both have '1'"),
        ({"defense.mode": "watch"}, "'enforce' or 'monitor'"),
        ({"defense.name": "backdoor-indicator"}, "does not support defense.mode"),
        ({"defense.name": "flwr.server.strategy:Krum"}, "does not report its decisions"),
        ({"defense.options": "blocked_clients = [1]"}, "set defense.mode and defense.blocked"),
    ],
)
def test_invalid_control_changes_no_file(path, read_files, overrides, message):
    expected_files = read_files(path)
    with pytest.raises(FedwardError, match=message):
        resume_run(path, overrides)
    assert read_files(path) == expected_files


def test_blocked_participants_are_replaced(start_run, tmp_path):
    overrides = {"participation": 0.25, "defense.name": "fedavg", "train.epochs": 1}
    run = start_run(tmp_path, overrides | {"defense.blocked-nodes": "0,1,2,3,4,5"})
    assert [row["client"] for row in run.read_clients(3)] == ["6", "7"] * 3
