"""Regression and binary runs, from training to the console, the reports and `fedward evaluate`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.reporting.report import write_report
from fed_app.reporting.report.run_page import build_run_page
from fed_app.reporting.saved_model import evaluate_saved_model
from fed_app.reporting.summaries import describe_round, describe_run
from fed_app.reporting.sweep_table import build_sweep_table
from fed_app.storage.results import load_sweep
from fed_app.storage.run_directory import EVIDENCE_FILE, RESULTS_FILE, RunDirectory
from fed_app.storage.sweep_results import RUNS_DIRECTORY, read_result_row

ROWS = np.random.default_rng(0).normal(size=(600, 24))
SCORES = ROWS[:, 16:].sum(axis=1) / np.sqrt(8)
PRICES = 3e5 + 5e4 * SCORES


@pytest.fixture(scope="module")
def run_task(run_in_process, tmp_path_factory):
    def run_settings(labels, settings=None):
        directory = tmp_path_factory.mktemp("task")
        np.savez(directory / "rows.npz", x=ROWS, y=labels)
        defaults = {
            "task": "regression" if labels.dtype.kind == "f" else "classification",
            "rounds": 4,
            "clients": 4,
            "data.name": "npz",
            "data.path": str(directory / "rows.npz"),
            "model.name": "mlp",
            "train.batch-size": 16,
            "train.epochs": 4,
            "defense.name": "fedavg",
            "defense.anchor-samples": 30,
        }
        scenario = to_scenario(defaults | (settings or {}))
        run_directory = RunDirectory.claim_for_scenario(scenario, directory / "run")
        run_in_process(run_directory)
        return run_directory

    return run_settings


@pytest.fixture(scope="module")
def clean_run(run_task):
    return run_task(PRICES)


@pytest.fixture(scope="module")
def attacked_run(run_task):
    return run_task(PRICES, {"attack.share": 0.75, "attack.shift": -2.0, "evaluation-interval": 2})


@pytest.fixture(scope="module")
def binary_run(run_task):
    return run_task((SCORES > 0).astype(int), {"model.trainable": "head"})


def list_figures(path):
    write_report(path)
    return {file.stem for file in (path / "figures").glob("*.png")}


def test_regression_result_is_independent_of_label_units(run_task, clean_run):
    prices, scores = clean_run.read_summary(), run_task(1e-3 * SCORES).read_summary()
    assert prices["r2"] > 0.6
    assert prices["r2"] == pytest.approx(scores["r2"], abs=0.01)
    assert prices["rmse"] == pytest.approx(5e7 * scores["rmse"], rel=0.05)


def test_regression_backdoor_shifts_prediction(clean_run, attacked_run):
    clean, attacked = clean_run.read_summary(), attacked_run.read_summary()
    assert attacked["prediction_shift"] < -5e4 < clean["prediction_shift"]
    assert attacked["asr"] > clean["asr"] + 0.5


def test_regression_optimized_trigger_shifts_prediction(run_task):
    summary = run_task(PRICES, {"attack.share": 0.75, "attack.trigger": "optimized"}).read_summary()
    assert summary["prediction_shift"] > 5e4


def test_regression_label_flip_reverses_predictions(run_task):
    summary = run_task(PRICES, {"attack.share": 1.0, "attack.name": "label-flip"}).read_summary()
    assert summary["r2"] < -1


def test_documented_prediction_snippet_reproduces_rmse(clean_run):
    text = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text(encoding="utf-8")
    snippet, namespace = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {}
    exec(snippet.replace("runs/wine", str(clean_run.path)), namespace)
    errors = namespace["predictions"].numpy() - namespace["dataset"].test.labels
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(clean_run.read_summary()["rmse"], rel=1e-3)


def test_describe_run_lists_task_metrics(clean_run, attacked_run, binary_run):
    assert re.search(r"4: RMSE [\d,]+, R² 0\.\d{3}\.$", describe_run(clean_run)[-1])
    assert re.search(r"%, prediction shift -[\d,]+\.$", describe_run(attacked_run)[-1])
    assert re.search(r"accuracy [\d.]+%, AUC 0\.\d{3}\.$", describe_run(binary_run)[-1])


def test_describe_round_accepts_row_without_model_metrics():
    assert describe_round({"round": 1, "honest": None}) == "Round   1: not evaluated"


def test_write_report_plots_predictions_for_regression(attacked_run):
    assert list_figures(attacked_run.path) == {"rounds", "verdicts", "predictions", "samples"}


def test_build_run_page_does_not_plot_token_ids(binary_run, tmp_path):
    path = shutil.copytree(binary_run.path, tmp_path / "run")
    np.savez(path / EVIDENCE_FILE, clean=np.ones((2, 8), int), triggered=np.ones((2, 8), int))
    titles = [section.title for section in build_run_page(RunDirectory(path)).sections if section]
    assert "Confusion matrix" in titles
    assert "Clean and triggered samples" not in titles


def test_sweep_reports_show_regression_metrics(clean_run, attacked_run, tmp_path):
    rows = []
    for name, run in ("clean", clean_run), ("attacked", attacked_run):
        shutil.copytree(run.path, tmp_path / RUNS_DIRECTORY / name)
        settings = {"seed": 0, "attack.share": run.scenario.attack.share, "defense.name": "fedavg"}
        rows.append({"run": name, "case": "", **settings, **read_result_row(run)})
    pd.DataFrame(rows).to_csv(tmp_path / RESULTS_FILE, index=False)
    console = Console(record=True, width=200)
    console.print(build_sweep_table(load_sweep(tmp_path)))
    text = console.export_text()
    assert text.split()[:5] == ["attack.share", "RMSE", "R²", "ASR", "shift"]
    assert f"{attacked_run.read_summary()['prediction_shift']:,.0f}" in text
    assert list_figures(tmp_path) == {"heat-map", "asr", "training-loss", "attackers"}


def test_evaluate_saved_model_prints_regression_metrics(clean_run):
    summary, text = clean_run.read_summary(), evaluate_saved_model(clean_run.path, "pgd", None, 999)
    assert re.search(rf"RMSE: +{summary['rmse']:,.0f}\nR²: +{summary['r2']:.3f}\n", text)


@pytest.mark.parametrize(("attack", "eps"), [("fgsm", None), ("pgd", 0.1)])
def test_evaluate_saved_model_refuses_attack_on_regression(clean_run, attack, eps):
    with pytest.raises(FedwardError, match="not defined for task = 'regression'"):
        evaluate_saved_model(clean_run.path, attack, eps, 10)


def test_evaluate_saved_model_loads_head_only_file(binary_run):
    text = evaluate_saved_model(binary_run.path, "fgsm", None, 999)
    assert re.search(rf"AUC: +{binary_run.read_summary()['auc']:.3f}\nRobust accuracy", text)
