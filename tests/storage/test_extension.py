"""Tests that resuming with a higher `rounds` extends a run and preserves its results."""

import os
from pathlib import Path

import pytest

from fed_app.api import load_run
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.simulation.runner import prepare_run
from fed_app.simulation.sweep import Sweep
from fed_app.storage.claiming import claim_run
from fed_app.storage.locking import lock_directory
from fed_app.storage.run_directory import CHECKPOINT_FILE, SCENARIO_FILE, RunDirectory
from fed_app.storage.status import ErrorKind

FORMAT_1 = Path(__file__).with_name("format-1")


def read_files(path):
    return {file.name: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def resume_run(path, round_count, overrides=()):
    return prepare_run(None, {"rounds": round_count, **dict(overrides)}, path, resume=True)


@pytest.fixture(scope="module")
def finished_paths(tiny_settings, run_in_process, tmp_path_factory):
    """Return uninterrupted runs of a stateful defense, keyed by round count."""
    paths = {round_count: tmp_path_factory.mktemp("finished") for round_count in (2, 3)}
    for round_count, path in paths.items():
        settings = tiny_settings | {"rounds": round_count, "defense.name": "foolsgold"}
        run_in_process(claim_run(to_scenario(settings), path, resume=False))
    return paths


@pytest.fixture
def run_path(finished_paths, tmp_path):
    return finished_paths[2].copy(tmp_path / "run")


def test_extension_after_kill_at_any_write_matches_longer_run(
    run_path, finished_paths, run_in_process, read_results, tmp_path, monkeypatch
):
    snapshots = []
    monkeypatch.setattr(
        os, "fsync", lambda _: snapshots.append(run_path.copy(tmp_path / str(len(snapshots))))
    )
    run_in_process(resume_run(run_path, 3))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert snapshots
    for snapshot in snapshots:
        run_in_process(resume_run(snapshot, 3))
    for path in run_path, *snapshots:
        assert read_results(path) == read_results(finished_paths[3]), path.name
        assert (path / "summary-2.json").read_bytes() == read_files(finished_paths[2])[
            "summary.json"
        ]


@pytest.mark.parametrize("anchor_samples", [0, 30])
def test_layer_ad_extension_matches_longer_run_without_rollback(
    tiny_settings, run_in_process, read_results, tmp_path, anchor_samples
):
    settings = tiny_settings | {"attack.share": 0.0, "defense.anchor-samples": anchor_samples}
    for name, round_count in ("extended", 2), ("longer", 3):
        scenario = to_scenario(settings | {"rounds": round_count})
        run_in_process(claim_run(scenario, tmp_path / name, resume=False))
    assert "rolled_back" not in (tmp_path / "longer/clients.csv").read_text()
    run_in_process(resume_run(tmp_path / "extended", 3))
    assert read_results(tmp_path / "extended") == read_results(tmp_path / "longer")


def test_resume_with_earlier_rounds_restores_run_after_failed_extension(run_path):
    expected_files = read_files(run_path)
    resume_run(run_path, 5).write_error(ErrorKind.RUN_ERROR, "No node could train.")
    with pytest.raises(FedwardError, match="resume with rounds=2"):
        load_run(run_path)
    assert resume_run(run_path, 2).finished
    assert read_files(run_path) == expected_files


def test_resume_increases_rounds_of_unfinished_run(
    tiny_settings, finished_paths, run_in_process, read_results, tmp_path
):
    settings = tiny_settings | {"rounds": 2, "defense.name": "foolsgold"}
    claim_run(to_scenario(settings), tmp_path, resume=False)
    run_in_process(resume_run(tmp_path, 3))
    assert read_results(tmp_path) == read_results(finished_paths[3])


def test_resume_rejects_earlier_rounds_after_new_round(run_path, run_in_process):
    run_in_process(resume_run(run_path, 3))
    with pytest.raises(FedwardError, match="rounds is 3 there, not 2"):
        resume_run(run_path, 2)
    assert len(load_run(run_path).rounds) == 3


@pytest.mark.parametrize(
    ("round_count", "overrides", "deleted_name", "message"),
    [
        (1, {}, "", "rounds is 2 there, not 1"),
        (3, {"seed": 5}, "", "seed is 0 there, not 5"),
        (3, {}, CHECKPOINT_FILE, "no checkpoint.npz of round 2"),
    ],
)
def test_rejected_extension_changes_no_file(
    run_path, round_count, overrides, deleted_name, message
):
    if deleted_name:
        (run_path / deleted_name).unlink()
    expected_files = read_files(run_path)
    with pytest.raises(FedwardError, match=message):
        resume_run(run_path, round_count, overrides)
    assert read_files(run_path) == expected_files


@pytest.mark.parametrize("file_name", ["", SCENARIO_FILE])
def test_extension_rejects_locked_run(run_path, file_name, monkeypatch):
    monkeypatch.setattr("fed_app.storage.locking.LOCK_TIMEOUT_SECONDS", 0)
    with (
        lock_directory(run_path, file_name=file_name),
        pytest.raises(FedwardError, match="Another process"),
    ):
        resume_run(run_path, 3)
    assert RunDirectory(run_path).finished


def test_extension_rejects_run_of_sweep(tmp_path):
    (tmp_path / "grid.toml").write_text('base = "demo"\nrounds = 2')
    sweep = Sweep.from_file(tmp_path / "grid.toml", tmp_path / "sweep")
    (run_directory,) = sweep.run_directories.values()
    with pytest.raises(FedwardError, match="belongs to a sweep"):
        resume_run(run_directory.path, 3)
    assert resume_run(run_directory.path.copy(tmp_path / "copy"), 3).scenario.rounds == 3


def test_extension_keeps_rows_of_finished_format_1_run(run_in_process, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FORMAT_1)
    path = (FORMAT_1 / "finished").copy(tmp_path / "run")
    run_in_process(resume_run(path, 4, {"model.name": "pooled_linear:build"}))
    extended, original = load_run(path), load_run(FORMAT_1 / "finished")
    assert (extended.summary["format"], extended.summary["round"]) == (2, 4)
    assert extended.rounds[list(original.rounds)][:3].equals(original.rounds)
    assert extended.clients[:12].equals(original.clients)
