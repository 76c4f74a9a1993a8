"""Runs and sweeps of format 2 open, resume and get the metrics that they were written without."""

from pathlib import Path

import pytest
import torch

from fed_app.api import load_run, load_sweep, write_report
from fed_app.models.building import build_model
from fed_app.simulation.runner import prepare_run
from fed_app.simulation.sweep import Sweep
from fed_app.storage.checkpoints import recover_checkpoint
from fed_app.storage.run_directory import MODEL_FILE, RESULTS_FILE, SUMMARY_FILE, RunDirectory

# A sweep of one LayerAD run with server samples, and that run as interrupted in round 3.
# Do not regenerate these files: they test backward compatibility.
FORMAT_2 = Path(__file__).with_name("format-2")
FORMAT_1 = Path(__file__).with_name("format-1")
RUN_NAME = "layer-ad-31462ef97af5"
CONFIRMATION = {"model.name": "pooled_linear:build"}


@pytest.fixture
def format_2_copy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FORMAT_1)
    return FORMAT_2.copy(tmp_path / "format_2_copy")


@pytest.fixture
def sweep_path(format_2_copy):
    (format_2_copy / "runs").mkdir()
    (format_2_copy / "finished").copy(format_2_copy / "runs" / RUN_NAME)
    return format_2_copy


def test_load_run_reads_finished_format_2_run(format_2_copy):
    run = load_run(format_2_copy / "finished")
    assert (run.summary["format"], run.summary["anchor_samples"]) == (2, 100)
    assert (len(run.rounds), len(run.clients)) == (3, 15)
    assert "Peak attack success: 48.6%" in write_report(run.path).read_text()
    model = build_model(run.scenario.model.name, (1, 28, 28), 10, seed=0)
    model.load_state_dict(torch.load(run.path / MODEL_FILE, weights_only=True))
    assert (run.path / SUMMARY_FILE).read_bytes() == (
        FORMAT_2 / "finished/summary.json"
    ).read_bytes()


@pytest.mark.parametrize(("fixtures", "peak_asr"), [(FORMAT_1, 0.0577778), (FORMAT_2, 0.485556)])
def test_load_run_computes_missing_metrics(fixtures, peak_asr):
    summary = load_run(fixtures / "finished").summary
    assert (summary["peak_asr"], summary["max_client_false_positive_rate"]) == (peak_asr, 0)
    assert summary["backdoor_lifespan"] is summary["backdoor_lifespan_lower_bound"] is None


def test_resume_completes_unfinished_format_2_run(format_2_copy, run_in_process):
    run_directory = prepare_run(None, CONFIRMATION, format_2_copy / "unfinished", resume=True)
    assert recover_checkpoint(run_directory).round == 2
    run_in_process(run_directory)
    resumed, finished = load_run(run_directory.path), load_run(FORMAT_2 / "finished")
    assert resumed.rounds["round"].tolist() == [1, 2, 3]
    assert resumed.rounds[list(finished.rounds)][:2].equals(finished.rounds[:2])
    assert resumed.clients[list(finished.clients)][:10].equals(finished.clients[:10])
    # The detector that wrote `finished` kept both attackers in round 3.
    last_round = resumed.clients[10:]
    assert last_round["excluded"].equals(last_round["role"] == "attacker")
    assert resumed.summary["asr"] < 0.05 < finished.summary["asr"]
    assert resumed.summary["loss"] < finished.rounds["loss"][1]


def test_extension_keeps_rows_of_finished_format_2_run(format_2_copy, run_in_process):
    path = format_2_copy / "finished"
    run_in_process(prepare_run(None, CONFIRMATION | {"rounds": 4}, path, resume=True))
    extended, original = load_run(path), load_run(FORMAT_2 / "finished")
    assert extended.summary["round"] == 4
    assert extended.rounds["net_asr"].notna().tolist() == [False, False, False, True]
    assert extended.summary["net_asr"] <= extended.summary["asr"]
    assert extended.rounds[list(original.rounds)][:3].equals(original.rounds)


def test_load_sweep_computes_missing_metrics_from_runs(sweep_path):
    results = load_sweep(sweep_path)
    assert results[["asr", "peak_asr"]].values.tolist() == [[0.485556, 0.485556]]
    assert list(results)[-2:] == ["max_client_false_positive_rate", "error"]
    assert "peak ASR" in write_report(sweep_path).read_text()


def test_load_sweep_leaves_missing_metrics_empty_without_runs():
    results = load_sweep(FORMAT_2 / RESULTS_FILE)
    assert (results["asr"][0], results["peak_asr"].isna().all()) == (0.485556, True)


def test_sweep_rerun_keeps_format_2_run(sweep_path, tmp_path, monkeypatch):
    monkeypatch.setattr("fed_app.simulation.launcher.start_private_superlink", pytest.fail)
    sweep = Sweep.from_file((FORMAT_2 / "sweep.toml").copy(tmp_path / "grid.toml"), sweep_path)
    assert sweep.run_directories == {RUN_NAME: RunDirectory(sweep_path / "runs" / RUN_NAME)}
    sweep.complete_runs(None, lambda: None)
    assert ",peak_asr," in (sweep_path / RESULTS_FILE).read_text()
    assert load_sweep(sweep_path)["peak_asr"].tolist() == [0.485556]
