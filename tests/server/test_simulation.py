"""Tests for `SimulatedFederation`, with an in-process Grid instead of Ray actors."""

import pytest
import torch
from flwr.app import Error
from flwr.clientapp.client_app import ClientAppException
from flwr.common import FitIns, ndarrays_to_parameters

from fed_app import client_app
from fed_app.clients import hosting
from fed_app.clients.simulated import build_simulated_client
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.server import scheduling, simulation
from fed_app.server.rounds import run_rounds
from fed_app.storage.run_directory import RunDirectory


@pytest.fixture
def simulated_grid(grid_factory, monkeypatch):
    def run_like_ray_actor(message, context, app=client_app.app):
        try:
            return app(message, context)
        except Exception as error:
            raise ClientAppException(str(error)) from error

    monkeypatch.setattr(client_app, "app", run_like_ray_actor)
    monkeypatch.setattr(client_app, "_is_simulation", lambda: True)
    return grid_factory({99: {}, 100: {}})


@pytest.fixture
def run_simulation(simulated_grid, base_settings, write_data, tmp_path):
    data = {"data.path": write_data(1), "defense.anchor-samples": 0}

    def run_to_completion(overrides=(), out="run"):
        scenario = to_scenario(base_settings | data | dict(overrides))
        directory = RunDirectory.claim_for_scenario(scenario, tmp_path / out, resume=True)
        run_rounds(directory, simulation.SimulatedFederation(simulated_grid, scenario))
        return directory

    return run_to_completion


def test_simulation_trains_custom_model(run_simulation, tmp_path, monkeypatch):
    (tmp_path / "users_package").mkdir()
    (tmp_path / "users_package" / "nets.py").write_text(
        "from torch import nn\ndef linear(shape, classes): return nn.Linear(shape[0], classes)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    overrides = {"model.name": "users_package.nets:linear", "train.lr": 1.0, "train.epochs": 20}
    directory = run_simulation(overrides | {"data.partition": "iid"})
    assert list(torch.load(directory.path / "model.pt")) == ["weight", "bias"]
    assert directory.read_summary()["accuracy"] > 0.9
    assert {row["client"] for row in directory.read_clients(3)} == {"0", "1", "2", "3"}


def test_client_failure_stops_simulation_and_keeps_finished_rounds(
    run_simulation, monkeypatch, tmp_path
):
    def build_failing_client(scenario, number, server_round, trigger_state):
        if (number, server_round) == (1, 3):
            raise MemoryError("out of memory")
        return build_simulated_client(scenario, number, server_round, trigger_state)

    monkeypatch.setattr(hosting, "build_simulated_client", build_failing_client)
    with pytest.raises(FedwardError, match=r"^Simulated client 1 failed: out of memory$"):
        run_simulation()
    assert len(RunDirectory(tmp_path / "run").read_rounds()) == 2


@pytest.mark.parametrize(
    ("reason", "expected_class"),
    [
        ("<class 'ray.exceptions.ActorDiedError'>:<'The actor died.'>", simulation.WorkerLostError),
        (
            "<class 'ray.exceptions.RayTaskError(ClientAppException)'>:<'"
            "Exception ClientAppException occurred. Message: bad shape'>",
            FedwardError,
        ),
    ],
)
def test_simulation_raises_worker_lost_error_only_for_ray_failure(
    run_simulation, simulated_grid, reason, expected_class
):
    simulated_grid.reply_overrides[99, 1, "train"] = lambda _: Error(0, reason)
    with pytest.raises(FedwardError, match=r"worker of simulated clients \d, \d failed") as raised:
        run_simulation({"data.partition": "iid"})
    assert raised.type is expected_class


def test_simulation_reports_missing_nodes(run_simulation, simulated_grid, monkeypatch):
    monkeypatch.setattr(simulation, "REGISTRATION_TIMEOUT_SECONDS", 0.05)
    simulated_grid.online.clear()
    with pytest.raises(FedwardError, match="num-supernodes must be at least 1"):
        run_simulation()


@pytest.mark.parametrize("attack", ["backdoor", "alie"])
def test_simulation_results_do_not_depend_on_batches(
    run_simulation, simulated_grid, read_results, monkeypatch, attack
):
    settings = {"clients": 7, "attack.name": attack, "attack.share": 0.3, "adversarial.rate": 0.3}
    simulated_grid.configs = {node: {} for node in range(91, 101)}

    def run_on_nodes(node_count, out):
        simulated_grid.online = set(range(91, 91 + node_count))
        simulated_grid.message_counts.clear()
        results = read_results(run_simulation(settings, out).path)
        return results, simulated_grid.message_counts.total() / 3

    expected, messages_per_round = run_on_nodes(10, "ten")
    assert messages_per_round == 7
    assert run_on_nodes(1, "one") == (expected, 1)
    assert run_on_nodes(3, "three") == (expected, 3)
    monkeypatch.setattr(scheduling, "MAX_REPLY_BYTES", 1)
    assert run_on_nodes(2, "bounded") == (expected, 7)


def test_send_instructions_gives_each_client_its_own_instruction(
    simulated_grid, base_settings, write_data
):
    scenario = to_scenario(
        base_settings | {"data.path": write_data(1), "defense.anchor-samples": 0}
    )
    federation = simulation.SimulatedFederation(simulated_grid, scenario)
    client = build_simulated_client(scenario, 0, 1)
    arrays = client.task.get_arrays(client.model)
    config = {"round": 1, "scenario": scenario.model_dump_json(by_alias=True)}
    first, second = (
        FitIns(ndarrays_to_parameters([scale * array for array in arrays]), config)
        for scale in (1, 0.5)
    )
    instructions = [first, first, first, second]
    proxies = federation.sample_participants(1)
    results, _ = federation.send_instructions(list(zip(proxies, instructions, strict=True)))()
    assert results == [
        (proxy, build_simulated_client(scenario, int(proxy.cid), 1).to_client().fit(instruction))
        for proxy, instruction in zip(proxies, instructions, strict=True)
    ]


def test_evaluation_interval_keeps_detection_metrics_and_robustness_rounds(run_simulation):
    settings = {"rounds": 5, "evaluation-interval": 3, "adversarial.test-every": 4}
    rows = run_simulation(settings | {"attack.share": 0.25}).read_rounds()

    def list_rounds(column):
        return [row["round"] for row in rows if row[column] is not None]

    assert list_rounds("accuracy") == list_rounds("asr") == [3, 4, 5]
    assert list_rounds("robust_accuracy") == [4, 5]
    assert list_rounds("recall") == [1, 2, 3, 4, 5]
