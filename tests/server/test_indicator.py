"""The PyTorch training of BackdoorIndicator's task, and its place in the round loop."""

import numpy as np
import torch
from torch import nn

from fed_app.config.settings import to_scenario
from fed_app.models.building import get_arrays
from fed_app.server.indicator import build_indicator_trainer
from fed_app.storage.run_directory import MODEL_FILE, RunDirectory
from fed_app.strategies import IndicatorTask


def test_indicator_trainer_matches_autograd_of_penalized_loss():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))
    inputs, labels = torch.rand(30, 4), torch.arange(30) % 3
    task = IndicatorTask(inputs.numpy(), labels.numpy(), 12, 0.05, 0.1, seed=0)
    actual = build_indicator_trainer(model)(get_arrays(model), task)
    weights = list(model.parameters())
    initial = nn.utils.parameters_to_vector(weights).detach()
    velocities = [0.0] * len(weights)
    for epoch in range(12):
        distance = (nn.utils.parameters_to_vector(weights) - initial).norm()
        loss = nn.functional.cross_entropy(model(inputs), labels) + 0.1 * distance
        for index, gradient in enumerate(torch.autograd.grad(loss, weights)):
            velocities[index] = 0.9 * velocities[index] + gradient + 5e-4 * weights[index].data
            weights[index].data -= (0.05 if epoch < 10 else 0.04) * velocities[index]
    for array, expected in zip(actual, get_arrays(model), strict=True):
        np.testing.assert_allclose(array, expected, atol=1e-4)


def test_server_lr_steps_from_broadcast_model(tiny_settings, run_in_process, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fed_app.server.strategy.build_indicator_trainer",
        lambda *_, **__: lambda arrays, task: [np.full_like(array, 0.01) for array in arrays],
    )
    settings = {"defense.name": "backdoor-indicator", "rounds": 1, "server-lr": 1e-9}
    directory = RunDirectory.claim_for_scenario(to_scenario(tiny_settings | settings), tmp_path)
    monkeypatch.setattr("fed_app.server.recorder.check_progress", lambda *_: None)
    run_in_process(directory)
    for tensor in torch.load(directory.path / MODEL_FILE).values():
        np.testing.assert_allclose(tensor, 0.01, atol=1e-6)
