"""Adversarial losses and self-detection on a SuperNode, which is a new object for each message."""

import numpy as np
import pytest

from fed_app.clients.deployed import DeployedNode
from fed_app.config.settings import to_scenario
from fed_app.datasets.loading import load_dataset
from fed_app.models.building import build_model, get_arrays

SERVER_SETTINGS = {
    "data.name": "npz",
    "data.classes": ",".join(map(str, range(10))),
    "data.shape": "1x28x28",
    "train.epochs": 1,
    "adversarial.eps": 8 / 255,
    "adversarial.step": 0.1,
    "adversarial.steps": 1,
}


@pytest.fixture(scope="module")
def fit_node(tmp_path_factory):
    """A function that trains a node of 24 images in two classes, and returns its reply."""
    train = load_dataset("fashion-mnist-sample").train
    shard = train.take_samples(np.flatnonzero(train.labels < 2)[:24])
    path = tmp_path_factory.mktemp("node") / "node.npz"
    np.savez(path, x=shard.inputs, y=shard.labels)
    arrays = get_arrays(build_model("lenet", (1, 28, 28), 10, seed=0))

    def fit(settings, *, is_attacked):
        scenario = to_scenario(SERVER_SETTINGS | settings).model_dump_json(by_alias=True)
        node = DeployedNode(7, {"data.path": str(path), "adversarial.attacked": is_attacked})
        return node.fit(arrays, {"round": 1, "scenario": scenario})

    return fit


@pytest.mark.parametrize("loss", ["n-fgsm", "calfat"])
@pytest.mark.parametrize("is_attacked", [False, True])
def test_node_detects_attack_and_trains_with_loss(fit_node, loss, is_attacked):
    settings = {"adversarial.loss": loss, "adversarial.selection": "auto"}
    arrays, _, metrics = fit_node(settings, is_attacked=is_attacked)
    assert metrics["declared_loss"] == (loss if is_attacked else "standard")
    assert all(np.isfinite(array).all() for array in arrays)


def test_calfat_uses_class_counts_of_node(fit_node):
    calibrated, uncalibrated = (
        fit_node({"adversarial.loss": "calfat", "adversarial.options": options}, is_attacked=True)
        for options in ("", "tau = 0")
    )
    assert calibrated[2]["train_loss"] < uncalibrated[2]["train_loss"] - 0.5
