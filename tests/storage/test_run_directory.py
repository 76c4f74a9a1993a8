import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from fed_app.api import load_run
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.models.building import build_model
from fed_app.reporting.report import write_report
from fed_app.simulation.runner import prepare_run
from fed_app.storage.checkpoints import MONITOR_METRICS, TASK_METRICS
from fed_app.storage.run_directory import (
    CLIENTS_FILE,
    ERROR_FILE,
    FORMAT_VERSION,
    MODEL_FILE,
    ROUNDS_FILE,
    SUMMARY_FILE,
    RunDirectory,
)

# Format 1 fixtures. Do not regenerate these files: they test backward compatibility.
FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def format_1_copy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FORMAT_1)
    return shutil.copytree(FORMAT_1, tmp_path / "format_1_copy")


def test_load_run_reads_finished_format_1_run(format_1_copy):
    run = load_run(format_1_copy / "finished")
    assert (run.summary["format"], run.scenario.defense.name) == (1, "fedavg")
    assert (len(run.rounds), len(run.clients)) == (3, 12)
    assert f"accuracy {run.rounds['accuracy'][2]:.1%}" in write_report(run.path).read_text()
    model = build_model(run.scenario.model.name, (1, 28, 28), 10, seed=0)
    model.load_state_dict(torch.load(run.path / MODEL_FILE, weights_only=True))


def test_resume_completes_unfinished_format_1_run(format_1_copy, run_in_process):
    run_in_process(
        prepare_run(
            None, {"model.name": "pooled_linear:build"}, format_1_copy / "unfinished", resume=True
        )
    )
    resumed, finished = load_run(format_1_copy / "unfinished"), load_run(format_1_copy / "finished")
    assert list(resumed.rounds) == [*finished.rounds, *TASK_METRICS, *MONITOR_METRICS, "net_asr"]
    assert resumed.rounds[list(finished.rounds)][:2].equals(finished.rounds[:2])
    assert resumed.summary["loss"] == pytest.approx(finished.summary["loss"], abs=0.02)


def test_resume_after_kill_during_column_migration_matches_uninterrupted_run(
    format_1_copy, run_in_process, read_results, tmp_path, monkeypatch
):
    path, snapshots = format_1_copy / "unfinished", []
    monkeypatch.setattr(
        os, "fsync", lambda _: snapshots.append(path.copy(tmp_path / str(len(snapshots))))
    )
    run_in_process(RunDirectory(path))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert any((snapshot / f"{ROUNDS_FILE}.partial").exists() for snapshot in snapshots)
    for snapshot in snapshots:
        run_in_process(RunDirectory(snapshot))
        assert read_results(snapshot) == read_results(path), snapshot.name


@pytest.mark.parametrize("kept_names", [[], [ROUNDS_FILE], [ROUNDS_FILE, CLIENTS_FILE]])
def test_resume_completes_format_1_run_without_checkpoint(
    format_1_copy, run_in_process, kept_names
):
    for name in {"checkpoint.npz", ROUNDS_FILE, CLIENTS_FILE}.difference(kept_names):
        (format_1_copy / "unfinished" / name).unlink()
    run_in_process(
        prepare_run(
            None, {"model.name": "pooled_linear:build"}, format_1_copy / "unfinished", resume=True
        )
    )
    resumed = load_run(format_1_copy / "unfinished")
    assert (resumed.summary["format"], resumed.rounds["round"].tolist()) == (2, [1, 2, 3])


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_resume_restricts_format_1_checkpoint_mode(format_1_copy, name):
    (format_1_copy / name / "checkpoint.npz").chmod(0o644)
    prepare_run(None, {"model.name": "pooled_linear:build"}, format_1_copy / name, resume=True)
    assert (format_1_copy / name / "checkpoint.npz").stat().st_mode & 0o777 == 0o600


def test_files_with_updates_or_samples_are_created_private(
    tiny_settings, run_in_process, tmp_path, monkeypatch
):
    run_directory, readable = (
        RunDirectory.claim_for_scenario(to_scenario(tiny_settings), tmp_path),
        set(),
    )
    (tmp_path / "checkpoint.npz.partial").touch()
    (tmp_path / "checkpoint.npz.partial").chmod(0o644)

    def collect_readable_files(descriptor):
        status = os.fstat(descriptor)
        (path,) = (path for path in tmp_path.rglob("*") if os.path.samestat(path.stat(), status))
        if status.st_mode & 0o077:
            readable.add(path.name.removesuffix(".partial"))

    monkeypatch.setattr(os, "fsync", collect_readable_files)
    umask = os.umask(0o022)
    try:
        run_in_process(run_directory)
        write_report(tmp_path)
    finally:
        os.umask(umask)
    assert ROUNDS_FILE in readable
    assert readable.isdisjoint({"checkpoint.npz", "evidence.npz", "samples.png", "report.html"})
    assert readable.isdisjoint({"decisions.jsonl", "round-1.npz"})


def test_load_run_rejects_newer_format(format_1_copy):
    (format_1_copy / "finished" / SUMMARY_FILE).write_text(
        json.dumps({"format": FORMAT_VERSION + 1})
    )
    with pytest.raises(FedwardError, match="Upgrade Fedward"):
        load_run(format_1_copy / "finished")


def test_run_files_have_documented_columns(reference_run):
    rounds, clients = (
        (reference_run.path / name).read_text().split()[0] for name in (ROUNDS_FILE, CLIENTS_FILE)
    )
    assert rounds.startswith("round,accuracy,f1,loss,train_loss,asr,robust_accuracy,true_positives")
    assert clients.startswith("round,client,role,excluded,weight,score,reason")
    assert {*rounds.split(","), "earliest_detection", "versions", "hardware"} <= set(
        reference_run.summary
    )


def test_claim_creates_distinct_directories_within_one_second(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({RunDirectory.claim_for_scenario(to_scenario({}), None).path for _ in range(3)}) == 3


def test_claim_reuses_directory_that_failed_before_round_1(tmp_path):
    RunDirectory.claim_for_scenario(to_scenario({"seed": 1}), tmp_path)
    (tmp_path / ERROR_FILE).write_text("No such data.")
    assert RunDirectory.claim_for_scenario(to_scenario({"seed": 2}), tmp_path).scenario.seed == 2
    (tmp_path / ROUNDS_FILE).touch()
    with pytest.raises(FedwardError, match="not empty"):
        RunDirectory.claim_for_scenario(to_scenario({"seed": 3}), tmp_path)


def test_claim_with_resume_rejects_user_files(tmp_path):
    (tmp_path / MODEL_FILE).write_text("mine")
    with pytest.raises(FedwardError, match="not empty"):
        RunDirectory.claim_for_scenario(to_scenario({}), tmp_path, resume=True)
