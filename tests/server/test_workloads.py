"""Tests each built-in defense on each workload type. The LoRA case is in `tests/text`."""

import numpy as np
import pandas as pd
import pytest

from fed_app.config.components import DEFENSES
from fed_app.errors import FedwardError

ROW_COUNT = 180
pytestmark = pytest.mark.parametrize("defense", DEFENSES)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("workloads"), np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(ROW_COUNT, 6)), columns=list("abcdef"))
    features.assign(target=50 + 10 * features["a"]).to_csv(path / "regression.csv", index=False)
    features.assign(
        color=rng.choice(["red", "green", "blue", "?"], ROW_COUNT),
        label=pd.cut(features["a"], [-9, -0.5, 0.5, 9], labels=["low", "medium", "high"]),
    ).to_csv(path / "categories.csv", index=False)
    labels = np.arange(ROW_COUNT) % 2
    images = rng.integers(0, 128, (ROW_COUNT, 8, 8)) + 100 * labels[:, None, None]
    np.savez(path / "images.npz", x=images.astype(np.uint8), y=labels)
    return path


@pytest.fixture
def run_on_file(run_workload, data_directory, defense_settings):
    def run_two_rounds(file_name, settings):
        data = {"data.name": file_name[-3:], "data.path": str(data_directory / file_name)}
        return run_workload(defense_settings | {"model.name": "mlp"} | data | settings)

    return run_two_rounds


def test_defense_runs_on_table_with_categories(run_on_file):
    summary = run_on_file("categories.csv", {"attack.target": 1})
    assert "color" in summary["feature_columns"]
    assert (0 <= summary["asr"] <= 1, summary["auc"]) == (True, None)


def test_defense_runs_on_regression(run_on_file, defense):
    if defense == "sfat":
        with pytest.raises(FedwardError, match="'sfat' needs classes for PGD"):
            run_on_file("regression.csv", {"task": "regression"})
        return
    summary = run_on_file("regression.csv", {"task": "regression", "server-lr": 1.5})
    assert summary["rmse"] > 0
    assert None not in (summary["r2"], summary["prediction_shift"])
    assert summary["accuracy"] is None
    assert 0 <= summary["asr"] <= 1


def test_defense_runs_on_two_classes(run_on_file):
    assert 0 <= run_on_file("images.npz", {"attack.target": 1})["auc"] <= 1


def test_defense_runs_on_resnet18_head(run_on_file):
    model = {"model.name": "resnet18", "model.options": "width = 2", "model.trainable": "head"}
    assert run_on_file("images.npz", model | {"attack.target": 1})["frozen_digest"]
