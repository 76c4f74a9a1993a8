"""The layer inputs and weight gradients of `torch_probe`, and the repair that uses them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fed_app.datasets.loading import load_dataset
from fed_app.models.building import build_model
from fed_app.probing.layer_inputs import MAX_ROW_COUNT
from fed_app.server.probe import torch_probe
from fed_app.strategies import Updates, repair
from fed_app.strategies.defense import Defense
from fed_app.strategies.detectors.detector import Detection, Detector, FoundTrigger

IMAGES, LABELS = np.random.default_rng(0).random((300, 1, 6, 6), "f"), np.arange(300) % 3
PATCH_MASK = np.pad(np.ones((1, 3, 3), bool), [(0, 0), (0, 25), (0, 25)])
TRIGGER = FoundTrigger(0, PATCH_MASK, np.ones(PATCH_MASK.shape, "f"))


def get_arrays(model):
    return [tensor.numpy().copy() for tensor in model.state_dict().values()]


def build_cnn(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 3)).eval()


@pytest.mark.parametrize("sample_count", [2, 300])
def test_compute_layer_inputs_matches_forward_hooks(sample_count):
    model, batch, hooked_inputs = build_cnn(1), IMAGES[:sample_count], []
    probe = torch_probe(build_cnn(0), IMAGES, LABELS)
    layer_inputs = probe.compute_layer_inputs(get_arrays(model), batch)
    for layer in model[0], model[4]:
        layer.register_forward_pre_hook(lambda _, args: hooked_inputs.append(args[0].detach()))
    model(torch.from_numpy(batch))
    patches = functional.unfold(hooked_inputs[0], 3, padding=1).mT.flatten(0, 1)
    names = list(model.state_dict())
    expected = {names.index("0.weight"): patches, names.index("4.weight"): hooked_inputs[1]}
    assert layer_inputs.keys() == expected.keys()
    for index, rows in layer_inputs.items():
        distances = torch.cdist(torch.from_numpy(rows).double(), expected[index].double()).min(1)
        assert distances.values.max() < 1e-4
        assert len(distances.indices.unique()) == len(rows)
        assert len(rows) >= min(len(expected[index]), MAX_ROW_COUNT)


def test_compute_weight_gradients_matches_autograd():
    model, targets = build_cnn(1), np.random.default_rng(1).dirichlet(np.ones(3), 8).astype("f")
    probe = torch_probe(build_cnn(0), IMAGES, LABELS)
    gradients = probe.compute_weight_gradients(get_arrays(model), IMAGES[:8], targets)
    functional.cross_entropy(model(torch.tensor(IMAGES[:8])), torch.tensor(targets)).backward()
    names = list(model.state_dict())
    expected = {names.index(name): value.grad.numpy() for name, value in model.named_parameters()}
    assert gradients.keys() == expected.keys()
    for index, gradient in gradients.items():
        np.testing.assert_allclose(gradient, expected[index], atol=1e-6)


@cache
def train_lenet(*, is_poisoned):
    """Return a trained LeNet's arrays, and a probe of 200 other samples."""
    train = load_dataset("fashion-mnist-sample").train
    images, model = train.to_model_inputs(), build_model("lenet", (1, 28, 28), 10, seed=0)
    inputs, labels = torch.tensor(images[200:]), torch.tensor(train.labels[200:])
    if is_poisoned:
        inputs[::5, PATCH_MASK], labels[::5] = 1.0, TRIGGER.target
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for batch in torch.randint(len(labels), (300, 32)):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return get_arrays(model), torch_probe(model, images[:200], train.labels[:200])


class KnownTriggerDetector(Detector):
    """Accepts every client and reports `TRIGGER`."""

    def __init__(self, probe):
        self.probe = probe

    def detect(self, updates):
        return Detection(np.ones(len(updates)), triggers=[TRIGGER])


def run_repair(arrays, probe):
    models = {str(i): [array + 1e-4 * (i - 1) for array in arrays] for i in range(3)}
    return Defense(KnownTriggerDetector(probe), repair=True)(Updates.of(models, arrays))


def compute_accuracy_and_asr(arrays, probe):
    test = load_dataset("fashion-mnist-sample").test
    network, images, labels = probe.load(arrays), test.to_model_inputs(), test.labels
    stamped = TRIGGER.stamp_inputs(images[labels != TRIGGER.target])
    clean_classes, stamped_classes = (network(batch)[0].argmax(1) for batch in (images, stamped))
    return np.mean(clean_classes == labels), np.mean(stamped_classes == TRIGGER.target)


def test_repair_removes_patch_backdoor_and_keeps_accuracy():
    arrays, probe = train_lenet(is_poisoned=True)
    accuracy, asr = compute_accuracy_and_asr(arrays, probe)
    assert accuracy > 0.75 and asr > 0.95
    verdict = run_repair(arrays, probe)
    assert verdict.note.startswith("backdoor_repaired (target_class=0, ")
    repaired_accuracy, repaired_asr = compute_accuracy_and_asr(verdict.model, probe)
    assert repaired_accuracy > accuracy - 0.05
    assert repaired_asr < 0.1


@pytest.mark.parametrize("cause", ["no backdoor", "no weight gradients", "loss limit"])
def test_repair_keeps_model_if_unneeded_impossible_or_harmful(cause, monkeypatch):
    arrays, probe = train_lenet(is_poisoned=cause != "no backdoor")
    if cause == "no weight gradients":
        probe = replace(probe, compute_weight_gradients=None)
    if cause == "loss limit":
        monkeypatch.setattr(repair, "compute_max_loss", lambda probe, loss: loss / 2)
    verdict = run_repair(arrays, probe)
    assert verdict.note.partition(" ")[0] == ("" if cause == "no backdoor" else "backdoor_found")
    for array, expected in zip(verdict.model, arrays, strict=True):
        np.testing.assert_allclose(array, expected, atol=1e-5)


def test_weight_gradients_of_regression_are_those_of_mean_squared_error():
    inputs, targets = np.split(np.random.default_rng(0).random((20, 6), "f"), [4], axis=1)
    model = nn.Linear(4, 2)
    weight, bias = arrays = get_arrays(model)
    probe = torch_probe(model, inputs, targets, task="regression")
    gradients = probe.compute_weight_gradients(arrays, inputs, targets)
    errors = 2 * (inputs @ weight.T + bias - targets) / targets.size
    np.testing.assert_allclose(gradients[0], errors.T @ inputs, atol=1e-6)
    np.testing.assert_allclose(gradients[1], errors.sum(axis=0), atol=1e-6)
