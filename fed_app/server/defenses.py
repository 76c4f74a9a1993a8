"""Constructs the defense that `defense.name` names. This module does not import PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.common import Config, NDArrays
from flwr.server.strategy import Strategy

from fed_app import strategies
from fed_app.config.components import DEFENSES
from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError
from fed_app.server.external_strategy import SERVER_OPTIMIZERS, ExternalStrategy, wrap_strategy
from fed_app.server.oracle import Oracle, RoleLookup
from fed_app.strategies import (
    AnchorFn,
    DefendedFedAvg,
    Defense,
    Detector,
    Guarded,
    IndicatorTrainer,
    Probe,
    Rule,
)
from fed_app.strategies.detectors import LayerADDetector

type DefenseStrategy = DefendedFedAvg | Guarded

# Strategy arguments that `defense.options` cannot set, because Fedward configures client sampling,
# evaluation, the reply format and the server's data.
RESERVED_OPTIONS = frozenset(
    {
        *("fraction_fit", "fraction_evaluate", "accept_failures", "initial_parameters"),
        *("min_fit_clients", "min_evaluate_clients", "min_available_clients"),
        *("on_fit_config_fn", "on_evaluate_config_fn", "evaluate_fn"),
        *("fit_metrics_aggregation_fn", "evaluate_metrics_aggregation_fn"),
        *("layer_names", "exchanged_arrays", "reply_format", "max_examples"),
        *("probe", "anchor_fn", "train_fn", "get_role", "trusted_clients"),
    }
)
_LAYER_AD_CLASSES = (strategies.LayerAD, LayerADDetector)


@dataclass(frozen=True)
class DefenseContext:
    """A run's inputs to its defense. The factories are called only if the defense uses them."""

    seed: int
    layer_names: list[str]
    initial_arrays: NDArrays
    get_role: RoleLookup
    build_probe: Callable[[], Probe | None]
    build_required_probe: Callable[[], Probe]
    build_anchor_fn: Callable[[], AnchorFn]
    build_noise_probe: Callable[[], Probe]
    build_indicator_trainer: Callable[[], IndicatorTrainer]


def check_defense(scenario: Scenario) -> None:
    """Construct the defense without data. Raise `FedwardError` for an invalid name or option."""
    placeholder_probe = Probe(np.zeros((1, 1)), np.zeros(1, int), lambda _: np.copy)
    placeholder_context = DefenseContext(
        seed=0,
        layer_names=["weight"],
        initial_arrays=[np.zeros(1, np.float32)],
        get_role=lambda client, server_round: None,
        build_probe=lambda: None,
        build_required_probe=lambda: placeholder_probe,
        build_anchor_fn=lambda: lambda server_round, arrays: arrays,
        build_noise_probe=lambda: placeholder_probe,
        build_indicator_trainer=lambda: lambda arrays, task: arrays,
    )
    build_defense(scenario, placeholder_context)


def uses_server_samples(scenario: Scenario) -> bool:
    """Return whether `scenario`'s defense reads the server's anchor samples."""
    return scenario.defense.uses_cohorts or issubclass(
        _load_defense_class(scenario.defense.name),
        (*_LAYER_AD_CLASSES, strategies.FLTrust, strategies.Sfat),
    )


def build_defense(scenario: Scenario, context: DefenseContext) -> DefenseStrategy:
    """Build `scenario`'s defense as a strategy that validates replies and records verdicts."""
    name, options = scenario.defense.name, scenario.defense.keyword_arguments
    defense_class = _load_defense_class(name)
    if reserved := sorted(RESERVED_OPTIONS & options.keys()):
        raise FedwardError(
            f"defense.options cannot set {', '.join(reserved)}: "
            "the app derives these arguments from the scenario."
        )
    arguments = _get_default_arguments(defense_class, scenario, context) | options
    try:
        strategy = _instantiate_strategy(defense_class, arguments, scenario, context)
        _apply_controls(strategy, scenario)
        strategy.defense.rule.check_client_count(scenario.count_participants())
    except Exception as error:  # A custom constructor can raise any exception type.
        options_text = f" with defense.options = {scenario.defense.options!r}" if options else ""
        raise FedwardError(f"defense.name = {name!r}{options_text}: {error}") from error
    return strategy


def _apply_controls(strategy: DefenseStrategy, scenario: Scenario) -> None:
    """Set the mode and the blocked clients by method, since a custom constructor may lack them."""
    settings = scenario.defense
    if strategy.defense.mode != "enforce" or strategy.defense.blocked_clients:
        raise ValueError("set defense.mode and defense.blocked-nodes, not constructor arguments")
    if settings.mode == "monitor" and type(strategy) is ExternalStrategy:
        raise ValueError(
            "defense.mode = 'monitor' needs a Detector, a Rule or a Fedward strategy, since "
            "another Flower strategy does not report its decisions"
        )
    strategy.set_mode(settings.mode)
    for client in settings.blocked_clients:
        strategy.block_client(client)
    # The federation checks these ids.
    strategy.confirm_client_ids([*settings.trusted_clients, *settings.blocked_clients])


def _load_defense_class(name: str) -> type[Any]:
    loaded = DEFENSES[name].load()
    if not (isinstance(loaded, type) and issubclass(loaded, Detector | Rule | Strategy)):
        raise FedwardError(
            f"defense.name = {name!r} must name a subclass of Detector, Rule or "
            f"flwr.server.strategy.Strategy (the classic API), not {loaded!r}."
        )
    return loaded


def _get_default_arguments(
    defense_class: type[Any], scenario: Scenario, context: DefenseContext
) -> dict[str, Any]:
    """Return the default constructor arguments for a built-in `defense_class` or subclass."""
    settings = scenario.defense
    if issubclass(defense_class, _LAYER_AD_CLASSES):
        return {
            "seed": context.seed,
            "trusted_clients": settings.trusted_clients,
            "probe": context.build_probe(),
            "adversarial_training": scenario.adversarial.rate > 0
            or scenario.adversarial.selection == "auto"
            or settings.cohorts,
        }
    if issubclass(defense_class, strategies.Flame):
        return {"seed": context.seed}
    if issubclass(defense_class, strategies.FLTrust):
        return {"anchor_fn": context.build_anchor_fn()}
    if issubclass(defense_class, strategies.Sfat):
        return {
            "probe": context.build_required_probe(),
            "epsilon": scenario.adversarial.eps,
            "steps": scenario.adversarial.steps,
            "step_size": scenario.adversarial.step,
        }
    if issubclass(defense_class, strategies.DeepSight):
        return {"seed": context.seed, "probe": context.build_noise_probe()}
    if issubclass(defense_class, strategies.BackdoorIndicator):
        return {
            "seed": context.seed,
            "probe": context.build_noise_probe(),
            "train_fn": context.build_indicator_trainer(),
        }
    if issubclass(defense_class, strategies.TrimmedMean):
        return {"beta": settings.beta}
    if issubclass(defense_class, strategies.Krum | strategies.MultiKrum | strategies.Bulyan):
        return {"num_malicious_clients": settings.num_malicious_clients}
    if issubclass(defense_class, Oracle):
        return {"get_role": context.get_role}
    return {}


def _instantiate_strategy(
    defense_class: type[Any],
    arguments: Mapping[str, Any],
    scenario: Scenario,
    context: DefenseContext,
) -> DefenseStrategy:
    scenario_json = scenario.model_dump_json(by_alias=True)

    def build_fit_config(server_round: int) -> Config:
        return {"round": server_round, "scenario": scenario_json}

    validation_arguments: dict[str, Any] = {
        "layer_names": context.layer_names,
        # Without `exchanged_arrays`, a majority of round 1 replies could omit model arrays.
        "exchanged_arrays": context.layer_names,
        "max_examples": scenario.defense.max_examples or None,
    }
    fedavg_arguments: dict[str, Any] = validation_arguments | {
        "min_fit_clients": 1,
        "min_evaluate_clients": 1,
        "min_available_clients": 1,
        "on_fit_config_fn": build_fit_config,
    }
    if issubclass(defense_class, DefendedFedAvg):
        return defense_class(**arguments, **fedavg_arguments)
    if issubclass(defense_class, Detector):
        return DefendedFedAvg(Defense(detector=defense_class(**arguments)), **fedavg_arguments)
    if issubclass(defense_class, Rule):
        return DefendedFedAvg(Defense(rule=defense_class(**arguments)), **fedavg_arguments)
    if issubclass(defense_class, SERVER_OPTIMIZERS) and scenario.server_lr != 1:
        # `SERVER_OPTIMIZERS` update an internal copy of the global model that ignores `server-lr`.
        raise ValueError("server-lr must be 1: set this optimizer's rate in defense.options")
    return wrap_strategy(
        defense_class, arguments, validation_arguments, context.initial_arrays, build_fit_config
    )
