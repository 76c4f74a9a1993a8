"""Builds the client of a simulated node."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import cast

import torch
from flwr.common import Config, Metrics
from torch import nn

from fed_app.attacks.attack import TRIGGER_STATE_KEY
from fed_app.clients.training_client import AttackerRole, HonestRole, Role, TrainingClient
from fed_app.config.scenario import Scenario
from fed_app.datasets.population import ATTACKED, ATTACKER, build_population
from fed_app.errors import FedwardError
from fed_app.models.scenario_model import build_scenario_model
from fed_app.tasks.building import build_task

CLIENT_FAILURE_PREFIX = "Simulated client "
DEVICE_KEY = "device"


def build_worker_model(scenario: Scenario) -> nn.Module:
    """Return a model for jobs, each of which first loads the global weights."""
    dataset = build_population(scenario).dataset
    output_count = build_task(scenario, dataset.classes).output_count
    return build_scenario_model(scenario, dataset.shape, output_count, needs_initial_weights=False)


# A worker's clients share one model.
get_worker_model = lru_cache(maxsize=1)(build_worker_model)


def describe_worker_device(scenario: Scenario) -> Metrics:
    """Return the name of the GPU of the worker's model under `DEVICE_KEY`, or {} on the CPU."""
    device = next(get_worker_model(scenario).parameters()).device
    return {DEVICE_KEY: torch.cuda.get_device_name(device)} if device.type == "cuda" else {}


@contextmanager
def attribute_failure(number: int) -> Iterator[None]:
    """Convert an exception of the block to a `FedwardError` that names client `number`."""
    try:
        yield
    except Exception as error:
        raise FedwardError(f"{CLIENT_FAILURE_PREFIX}{number} failed: {error}") from error


def parse_round_config(config: Config) -> tuple[int, bytes]:
    """Return the arguments `server_round` and `trigger_state` of `build_simulated_client`."""
    return int(config["round"]), cast(bytes, config.get(TRIGGER_STATE_KEY, b""))


def build_simulated_client(
    scenario: Scenario, number: int, server_round: int, trigger_state: bytes = b""
) -> TrainingClient:
    """Return client `number` of the scenario's population, with its role in `server_round`."""
    population = build_population(scenario)
    task, model = build_task(scenario, population.dataset.classes), get_worker_model(scenario)
    role_name = population.get_role(number, server_round)
    role: Role = HonestRole(is_attacked=role_name == ATTACKED)
    if role_name == ATTACKER:
        pool = population.sample_attacker_pool()
        role = AttackerRole(population.attacker_ranks[number], pool, trigger_state)
    return TrainingClient(model, task, population.get_shard(number), scenario, number, role)
