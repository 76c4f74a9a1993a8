import pytest
import torch

from fed_app.clients import hosting
from fed_app.config.settings import to_scenario
from fed_app.models import scenario_model
from fed_app.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    ("settings", "expected_type"),
    [
        ({"model.name": "lenet"}, "cpu"),
        ({"model.name": "lenet", "model.options": "channels = [4, 8]"}, "cpu"),
        ({"model.name": "lenet", "model.options": "channels = [32, 64]"}, "meta"),
        ({"model.name": "lenet", "device": "cuda"}, "meta"),
        ({"model.name": "resnet"}, "meta"),
    ],
)
def test_build_scenario_model_keeps_small_model_on_cpu(monkeypatch, settings, expected_type):
    monkeypatch.setattr(scenario_model, "select_device", lambda name: torch.device("meta"))
    model = scenario_model.build_scenario_model(to_scenario(settings), (1, 8, 8), 2)
    assert next(model.parameters()).device.type == expected_type


def test_summary_records_device_of_clients(monkeypatch, run_in_process, tiny_settings, tmp_path):
    monkeypatch.setattr(hosting, "describe_worker_device", lambda scenario: {"device": "Test GPU"})
    scenario = to_scenario(tiny_settings | {"rounds": 1, "defense.name": "fedavg"})
    run_in_process(directory := RunDirectory.claim_for_scenario(scenario, tmp_path / "run"))
    hardware = directory.read_summary()["hardware"]
    assert (hardware["device"], hardware["server_device"]) == ("Test GPU", "cpu")
