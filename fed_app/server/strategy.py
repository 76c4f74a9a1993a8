"""Builds a run's strategy from its scenario, its model and the server's samples."""

from collections.abc import Sequence

import numpy as np
from flwr.common import FitIns, Parameters
from flwr.server.client_proxy import ClientProxy
from torch import nn

from fed_app.config.components.losses import is_adversarial_loss
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_secret_seed, derive_seed
from fed_app.errors import FedwardError
from fed_app.server.anchor import build_anchor_fn
from fed_app.server.defenses import (
    DefenseContext,
    DefenseStrategy,
    build_defense,
    uses_server_samples,
)
from fed_app.server.federation import ServerData
from fed_app.server.indicator import build_indicator_trainer
from fed_app.server.probe import torch_probe
from fed_app.strategies import AnchorFn, CohortRule, DefendedFedAvg, Probe
from fed_app.tasks.building import build_task


def count_anchor_samples(scenario: Scenario, federation: ServerData) -> int:
    """The number of server samples that the scenario's defense uses."""
    return len(federation.anchor) if uses_server_samples(scenario) else 0


def build_strategy(scenario: Scenario, federation: ServerData, model: nn.Module) -> DefenseStrategy:
    """The strategy for `defense.name`. `model` must hold the initial weights."""

    def build_probe() -> Probe:
        _require_server_samples(federation)
        # Convert with `task.to_tensors`, which standardizes regression labels.
        inputs, labels = task.to_tensors(federation.anchor)
        array_names = task.get_array_names(model)
        return torch_probe(
            model, inputs.numpy(), labels.numpy(), array_names=array_names, task=scenario.task
        )

    def build_server_trainer() -> AnchorFn:
        _require_server_samples(federation)
        return build_anchor_fn(scenario, federation, model)

    def build_noise_probe() -> Probe:
        # Two synthetic samples hold the lowest and highest input values, so no data is needed.
        limits = np.array([0, 1], np.float32)
        if scenario.model.hugging_face_name:
            embedding = model.get_input_embeddings()  # type: ignore[operator]
            limits = np.array([0, embedding.num_embeddings - 1])
        inputs = np.stack([np.full(federation.shape, limit) for limit in limits])
        labels = np.array([-1.0, 1.0] if scenario.task == "regression" else [0, 1])
        array_names = task.get_array_names(model)
        return torch_probe(model, inputs, labels, array_names=array_names, task=scenario.task)

    task = build_task(scenario, federation.classes)
    context = DefenseContext(
        seed=_derive_defense_seed(scenario, federation),
        layer_names=task.get_array_names(model),
        initial_arrays=task.get_arrays(model),
        get_role=federation.get_role,
        build_probe=lambda: build_probe() if len(federation.anchor) else None,
        build_required_probe=build_probe,
        build_anchor_fn=build_server_trainer,
        build_noise_probe=build_noise_probe,
        build_indicator_trainer=lambda: build_indicator_trainer(
            model, array_names=task.get_array_names(model)
        ),
    )
    strategy = build_defense(scenario, context)
    if scenario.defense.uses_cohorts:
        strategy.defense.rule = CohortRule(
            strategy.defense.rule,
            build_probe(),
            lambda metrics: is_adversarial_loss(metrics.get("declared_loss")),
            seed=context.seed,
        )
    return strategy


def get_sent_parameters(
    strategy: DefenseStrategy,
    instructions: Sequence[tuple[ClientProxy, FitIns]],
    parameters: Parameters,
) -> Parameters:
    """Return the origin of a round's updates: `parameters`, after `Detector.prepare_model`."""
    is_shared = isinstance(strategy, DefendedFedAvg) and instructions
    return instructions[0][1].parameters if is_shared else parameters


def _derive_defense_seed(scenario: Scenario, federation: ServerData) -> int:
    if federation.secret:
        return derive_secret_seed(federation.secret, "defense")
    return derive_seed(scenario.seed, "defense")


def _require_server_samples(federation: ServerData) -> None:
    if not len(federation.anchor):
        raise FedwardError(
            "FLTrust, SFAT and defense.cohorts need samples on the server: "
            "set defense.anchor-samples above 0 and, in a deployment, data.path."
        )
