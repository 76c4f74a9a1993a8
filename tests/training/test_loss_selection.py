import numpy as np
import pytest
import torch

from fed_app.clients.training_client import HonestRole, TrainingClient
from fed_app.config.components import LOSSES
from fed_app.config.settings import to_scenario
from fed_app.evaluation.robustness import compute_robust_accuracy
from fed_app.models.building import build_model, get_arrays
from fed_app.tasks.classification import ClassificationTask
from fed_app.training import adversarial_losses, loss_selection
from fed_app.training.job import build_standard_job
from fed_app.training.trainer import Trainer

UNATTACKED_ROLE, ATTACKED_ROLE = HonestRole(), HonestRole(is_attacked=True)
FAST_SETTINGS = {
    "train.epochs": 1,
    "train.batch-size": 32,
    "adversarial.steps": 3,
    "adversarial.step": 0.05,
}


def build_client(sample_dataset, settings, sample_count=96, role=UNATTACKED_ROLE):
    model = build_model("lenet", sample_dataset.shape, 10, seed=0)
    shard, scenario = (
        sample_dataset.train.take_samples(slice(sample_count)),
        to_scenario(FAST_SETTINGS | settings),
    )
    return TrainingClient(model, ClassificationTask(10), shard, scenario, 0, role)


def fit_client(client, trained_model):
    arrays, _, metrics = client.fit(get_arrays(trained_model), {"round": 1})
    return np.concatenate([array.ravel() for array in arrays]), metrics.get("declared_loss")


@pytest.mark.parametrize("selection", ["known", "auto"])
def test_unattacked_client_runs_standard_job(sample_dataset, trained_model, selection):
    weights, declared = fit_client(
        build_client(sample_dataset, {"adversarial.selection": selection}), trained_model
    )
    assert declared == "standard"
    assert np.array_equal(
        weights,
        fit_client(build_client(sample_dataset, {}, role=build_standard_job), trained_model)[0],
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_attacked_client_declares_loss_and_gains_robustness(sample_dataset, trained_model, loss):
    test = (
        torch.from_numpy(sample_dataset.test.to_model_inputs()),
        torch.from_numpy(sample_dataset.test.labels),
    )
    settings = {"adversarial.loss": loss, "adversarial.test-samples": 200, "train.lr": 0.05}
    client = build_client(sample_dataset, settings, sample_count=1600, role=ATTACKED_ROLE)
    assert fit_client(client, trained_model)[1] == loss
    before, after = (
        compute_robust_accuracy(m, *test, client.scenario) for m in (trained_model, client.model)
    )
    assert after > 1.5 * before


def test_loss_receives_class_counts_of_shard(sample_dataset, trained_model, monkeypatch):
    monkeypatch.setattr(
        adversarial_losses, "compute_calfat_loss", lambda *arguments: arguments[3].class_counts
    )
    client = build_client(sample_dataset, {"adversarial.loss": "calfat"}, 3, ATTACKED_ROLE)
    job = client.build_job(Trainer(client.model, client.task, get_arrays(trained_model)), 1)
    assert job.loss(None, None, None) == tuple(np.bincount(client.shard.labels, minlength=10))


def test_auto_selection_detects_attack_deterministically(sample_dataset, trained_model):
    client = build_client(sample_dataset, {"adversarial.selection": "auto"}, role=ATTACKED_ROLE)
    (first, declared), (again, _) = (
        fit_client(client, trained_model),
        fit_client(client, trained_model),
    )
    assert declared == "trades"
    assert np.array_equal(first, again)


def test_auto_selection_trains_on_perturbed_inputs_after_false_negative(
    sample_dataset, trained_model, monkeypatch
):
    monkeypatch.setattr(loss_selection, "detect_perturbation", lambda *_: False)
    client = build_client(sample_dataset, {"adversarial.selection": "auto"}, role=ATTACKED_ROLE)
    clean = torch.from_numpy(client.shard.to_model_inputs())
    job = client.build_job(Trainer(client.model, client.task, get_arrays(trained_model)), 1)
    assert fit_client(client, trained_model)[1] == "standard"
    assert float((job.inputs - clean).abs().max()) == pytest.approx(0.1, abs=1e-6)
