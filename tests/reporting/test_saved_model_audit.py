import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from fed_app.cli import app
from fed_app.config.settings import to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.reporting import saved_model_audit
from fed_app.reporting.saved_model_audit import REPAIRED_MODEL_FILE, open_run_audit
from fed_app.storage.run_directory import MODEL_FILE, SUMMARY_FILE, RunDirectory

STORAGE_FIXTURES = Path(__file__).parents[1] / "storage"
BASE_SETTINGS = {"rounds": 4, "clients": 3, "model.name": "mlp", "defense.name": "fedavg"} | {
    "model.options": "hidden_sizes = [32]",
    "data.partition": "iid",
    "data.test-share": 0.3,
    "train.epochs": 3,
    "train.optimizer": "adam",
    "train.lr": 0.01,
    "attack.share": 0.7,
    "attack.target": 2,
}
TEXT_SETTINGS = {"data.name": "text", "data.scaling": "auto", "model.name": "hf:a/b"}
TEXT_SETTINGS |= {"model.options": "", "attack.trigger": "word", "attack.options": ""}


@pytest.fixture(scope="module")
def trained_runs(tmp_path_factory, run_in_process):
    """Runs on 8 × 8 digits and a regression. Class and column names have an escape sequence."""
    directory = tmp_path_factory.mktemp("audit")
    inputs, labels = load_digits(return_X_y=True)
    table = pd.DataFrame(inputs / 16, columns=[f"pixel\x1b[2J{i}" for i in range(64)])
    table.assign(label=labels).to_csv(directory / "digits.csv", index=False)
    images = (inputs * 15).astype(np.uint8).reshape(-1, 8, 8)
    np.savez(
        directory / "digits.npz", x=images, y=labels, classes=[f"\x1b[2J{i}" for i in range(10)]
    )
    csv = {"data.name": "csv", "data.path": str(directory / "digits.csv"), "data.scaling": "none"}
    npz = {"data.name": "npz", "data.path": str(directory / "digits.npz")}
    rows = np.random.default_rng(0).random((1797, 24)) * (np.arange(24) > 15)
    np.savez(directory / "rows.npz", x=rows, y=rows.sum(axis=1))
    regression = {"task": "regression", "data.path": str(directory / "rows.npz")}
    blend = {"attack.trigger": "blended", "attack.options": "opacity = 0.3"}
    cases = {
        "table": csv | blend,
        "clean": csv | {"attack.share": 0.0},
        "regression": npz
        | regression
        | {"data.scaling": "none", "attack.target": 8, "attack.shift": -4.0},
        "images": npz | blend,
    }
    for name, settings in cases.items():
        scenario = to_scenario(BASE_SETTINGS | settings)
        run_in_process(RunDirectory.claim_for_scenario(scenario, directory / name))
    return directory


@pytest.fixture
def copy_run(trained_runs, tmp_path):
    return lambda name: (trained_runs / name).copy(tmp_path / name)


def run_audit(path, *options):
    return CliRunner().invoke(app, ["audit", str(path), *options], catch_exceptions=False)


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}


def change_settings(path, changes):
    run_directory = RunDirectory(path)
    run_directory.write_scenario(to_scenario(to_settings(run_directory.scenario) | changes))


def test_audit_of_clean_run_exits_with_0_and_writes_nothing(copy_run):
    files = read_files(path := copy_run("clean"))
    result = run_audit(path, "--repair")
    assert (result.exit_code, read_files(path)) == (0, files)
    assert result.output.startswith("No backdoor found on 539 clean samples")


def test_audit_names_class_and_columns_without_reading_attack(copy_run):
    result = run_audit(path := copy_run("table"))
    assert result.exit_code == 3
    assert "samples: class 2.\n" in result.output
    assert re.search(r"  pixel\\x1b\[2J\d+: 1 \(clean mean 0\)", result.output)
    change_settings(path, {"attack.share": 0.0, "attack.target": 5, "attack.trigger": "blended"})
    for name in "clients.csv", "rounds.csv", "evidence.npz", "checkpoint.npz":
        (path / name).unlink()
    assert run_audit(path).output == result.output


def test_audit_writes_private_image(copy_run):
    result = run_audit(copy_run("images"))
    image_path = Path(re.search("Image: (.*)", result.output)[1])
    assert (result.exit_code, image_path.stat().st_mode & 0o777) == (3, 0o600)
    assert r"class 2 (\x1b[2J2)" in result.output
    with Image.open(image_path) as image:
        assert image.format == "PNG"


def test_audit_reports_backdoor_if_image_cannot_be_written(copy_run):
    path = copy_run("images")
    for kind in "sparse", "periodic", "dense":
        (path / f"audit-2-{kind}.png").mkdir()
    result = run_audit(path)
    assert result.exit_code == 3
    assert "Cannot write the pattern's image" in result.output


@pytest.mark.parametrize(
    ("name", "expected"),
    [("table", r"Accuracy on 180 .* a cost of -?[0-3]\.\d points"), ("regression", "RMSE on 180")],
)
def test_repair_adds_model_that_passes_audit(copy_run, name, expected):
    files = read_files(path := copy_run(name))
    result = run_audit(path, "--repair")
    assert result.exit_code == 3
    assert re.search(expected, result.output)
    assert ("a lower prediction" in result.output) == (name == "regression")
    assert "Its audit finds no backdoor" in result.output
    assert read_files(path).keys() - files.keys() == {REPAIRED_MODEL_FILE}
    assert files.items() <= read_files(path).items()
    (path / REPAIRED_MODEL_FILE).replace(path / MODEL_FILE)
    assert run_audit(path).exit_code == 0


def test_repair_does_not_train_on_samples_that_measure_it(copy_run, monkeypatch):
    probes = []

    def record_probe(probe, arrays, audit, *, seed):
        probes.append(probe)
        return arrays

    monkeypatch.setattr(saved_model_audit, "repair_backdoors", record_probe)
    with open_run_audit(copy_run("table")) as run:
        repair = run.repair_model(run.audit_model())
        held_out = run.samples.inputs[: repair.held_out_count]
    assert len(probes[0].labels) + len(held_out) == 539
    assert not (probes[0].inputs[:, None] == held_out).all(axis=2).any()
    assert repair.audit.targets == [2]


def test_kill_during_repair_keeps_both_models(copy_run):
    path = copy_run("table")
    (path / REPAIRED_MODEL_FILE).write_bytes(b"an earlier repair")
    files = read_files(path)
    script = """
import os, signal, torch
from fed_app.cli import main

def write_part_and_kill(state, file):
    file.write(b"truncated")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

torch.save = write_part_and_kill
main()
"""
    command = [sys.executable, "-c", script, "audit", os.fspath(path), "--repair"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert files.items() < read_files(path).items()
    assert run_audit(path, "--repair").exit_code == 3
    assert read_files(path).keys() == files.keys()
    assert torch.load(path / REPAIRED_MODEL_FILE, weights_only=True)


def test_audit_of_deployment_uses_all_server_data(copy_run):
    path = copy_run("images")
    (path / "dataset.json").unlink()
    classes = ",".join(f"\x1b[2J{i}" for i in range(10))
    change_settings(path, {"data.classes": classes, "data.shape": "1x8x8"})
    summary = json.loads((path / SUMMARY_FILE).read_text())
    (path / SUMMARY_FILE).write_text(json.dumps(summary | {"deployed": True}))
    assert "on 1,000 clean samples: class 2" in run_audit(path).output
    change_settings(path, {"data.path": ""})
    with pytest.raises(FedwardError, match="server held no data"):
        run_audit(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (TEXT_SETTINGS, "token ids have none"),
        ({"data.test-share": 0.05}, r"test split has \d\d samples"),
        ({"data.test-share": 0.07}, "the repair needs 100 samples"),
    ],
)
def test_audit_raises_for_unsuitable_data(copy_run, changes, message):
    path = copy_run("table")
    (path / "dataset.json").unlink()
    change_settings(path, changes)
    with pytest.raises(FedwardError, match=message):
        run_audit(path, "--repair")


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_audit_of_older_run_needs_confirmed_model(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(STORAGE_FIXTURES / "format-1")
    path = (STORAGE_FIXTURES / name / "finished").copy(tmp_path / "run")
    with pytest.raises(FedwardError, match="--model pooled_linear:build"):
        run_audit(path)
    assert "on 1,000 clean samples" in run_audit(path, "--model", "pooled_linear:build").output
