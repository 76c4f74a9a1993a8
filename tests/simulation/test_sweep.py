"""One sweep on Flower with two workers. Its last run has the scenario of `reference_run`."""

import csv
from types import SimpleNamespace

import pytest
import tomli_w
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fed_app.api import load_sweep
from fed_app.errors import FedwardError
from fed_app.simulation.sweep import Sweep

SCRIPT = "<script>alert(1)</script>"
CASES = [
    {"name": SCRIPT, "rounds": 1, "clients": 12, "seed": [2, 3], "defense.name": "foolsgold"},
    {"name": "=1+1", "data.name": "npz", "data.path": "missing.npz"},
    {"name": "open", "defense.name": "fedavg", "attack.share": 0.6, "attack.trigger": "fixed"},
    {"name": "short"},
]


def write_grid(path, short_settings, cases):
    path.write_text(tomli_w.dumps({"base": "demo", **short_settings, "case": cases}))
    return path


@pytest.fixture(scope="module")
def sweep(run_fedward, short_settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    file = write_grid(directory / "grid.toml", short_settings, CASES)
    result = run_fedward("sweep", file, "--out", directory / "out", "--workers=2", "--tensorboard")
    return SimpleNamespace(
        out=directory / "out",
        result=result,
        table=load_sweep(directory / "out"),
        csv=(directory / "out/results.csv").read_text(),
        page=(directory / "out/report.html").read_text(),
    )


def test_sweep_run_on_two_workers_matches_reference_run(sweep, reference_run, read_results):
    last = sweep.table.iloc[-1]
    assert read_results(sweep.out / "runs" / last["run"]) == read_results(reference_run.path)
    assert (last["accuracy"], last["asr"]) == (
        reference_run.summary["accuracy"],
        reference_run.summary["asr"],
    )


def test_sweep_writes_one_tensorboard_step_per_round(sweep):
    for run in sweep.table.query("status == 'finished'").itertuples():
        events = EventAccumulator(str(sweep.out / "runs" / run.run / "tensorboard")).Reload()
        assert [event.step for event in events.Scalars("asr")] == list(range(1, run.rounds + 1))
        assert events.Scalars("asr")[-1].value == pytest.approx(run.asr)


def test_backdoor_succeeds_without_defense(sweep):
    undefended = sweep.table.set_index("case").loc["open"]
    assert undefended["asr"] > 0.9
    assert undefended["accuracy"] > 0.5


def test_sweep_records_failed_run_and_continues(sweep):
    assert sweep.table["status"].tolist() == ["finished"] * 2 + ["failed"] + ["finished"] * 2
    assert "missing.npz" in sweep.table["error"][2]
    assert "missing.npz" in sweep.page
    assert sweep.result.returncode == 1
    assert "1 of 5 runs failed" in sweep.result.stderr


def test_sweep_prints_remaining_time_and_seed_statistics(sweep):
    accuracy = 100 * sweep.table["accuracy"][:2]
    assert f"{accuracy.mean():.1f} ± {accuracy.std():.1f}" in sweep.result.stdout
    assert " left" in sweep.result.stdout


def test_sweep_escapes_case_names(sweep):
    assert list(csv.DictReader(sweep.csv.splitlines()))[2]["case"] == "'=1+1"
    assert sweep.table["case"].tolist()[1:3] == [SCRIPT, "=1+1"]
    assert "<script" not in sweep.page
    assert "&lt;script&gt;" in sweep.page


def test_sweep_rerun_skips_finished_runs(sweep, short_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("fed_app.simulation.launcher.start_private_superlink", pytest.fail)
    before = {file: file.stat().st_mtime_ns for file in sweep.out.glob("runs/*/*")}
    rerun = Sweep.from_file(
        write_grid(tmp_path / "grid.toml", short_settings, CASES[::2]), sweep.out
    )
    rerun.complete_runs(None, lambda: None)
    assert load_sweep(sweep.out)["status"].tolist() == ["finished"] * 3
    assert {file: file.stat().st_mtime_ns for file in sweep.out.glob("runs/*/*")} == before


def test_sweep_rejects_nonempty_directory_unchanged(short_settings, tmp_path):
    file = write_grid(tmp_path / "sweep.toml", short_settings, CASES)
    with pytest.raises(FedwardError, match="neither empty nor a sweep directory"):
        Sweep.from_file(file, tmp_path)
    assert list(tmp_path.iterdir()) == [file]
