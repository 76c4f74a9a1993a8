"""Checks a scenario's node ids, import paths and options before Flower starts."""

import inspect
from typing import Any, NamedTuple

from fed_app.config.components import ATTACKS, DATASETS, DEFENSES, LOSSES, MODELS, TRIGGERS
from fed_app.config.node_ids import check_simulated_ids
from fed_app.config.registry import Registry
from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError
from fed_app.storage.import_guard import format_settings


class _Component(NamedTuple):
    """A component that a run calls as `component(*positional_names, **options)`."""

    key: str
    name: str
    registry: Registry
    positional_names: tuple[str, ...]
    options: dict[str, Any]


def check_components(scenario: Scenario) -> None:
    """Raise if a component cannot be imported, or its signature rejects the arguments of a run.

    Built-in components without options are skipped, so a default scenario imports nothing.
    """
    check_simulated_ids(scenario)
    for key, import_path in scenario.import_paths.items():
        if import_path.startswith("__main__:"):
            raise FedwardError(
                f"{key} = {import_path!r}: Flower's processes cannot import from __main__. "
                "Move the definition to a module."
            )
    for component in _list_components(scenario):
        if component.key == "model.name" and scenario.model.hugging_face_name:
            continue  # The `hf:` model factory accepts arbitrary keyword options.
        if component.name not in component.registry or component.options:
            _check_signature(component)
    if scenario.defense.name not in DEFENSES or scenario.defense.keyword_arguments:
        from fed_app.server.defenses import check_defense

        _load_component("defense.name", scenario.defense.name, DEFENSES)
        check_defense(scenario)


def _list_components(scenario: Scenario) -> list[_Component]:
    data, model, attack, loss = scenario.data, scenario.model, scenario.attack, scenario.adversarial
    model_names = "input_shape", "num_classes"
    loss_names = "model", "inputs", "labels", "settings"
    return [
        _Component("data.name", data.name, DATASETS, ("request",), data.keyword_arguments),
        _Component("model.name", model.name, MODELS, model_names, model.keyword_arguments),
        _Component("attack.name", attack.name, ATTACKS, (), attack.attack_arguments),
        _Component(
            "attack.trigger", attack.trigger, TRIGGERS, ("context",), attack.trigger_arguments
        ),
        _Component("adversarial.loss", loss.loss, LOSSES, loss_names, loss.keyword_arguments),
    ]


def _load_component(key: str, name: str, registry: Registry) -> Any:
    try:
        return registry[name].load()
    except FedwardError as error:
        raise FedwardError(f"{key}: {error}") from error


def _check_signature(component: _Component) -> None:
    key, name, registry, positional_names, options = component
    factory = _load_component(key, name, registry)
    try:
        inspect.signature(factory).bind(*positional_names, **options)
    except (TypeError, ValueError) as error:
        arguments = [*positional_names, *(f"{key}={value!r}" for key, value in options.items())]
        raise FedwardError(
            f"{format_settings({key: name})} cannot be called with ({', '.join(arguments)}): "
            f"{error}. Check {key} and {key.partition('.')[0]}.options."
        ) from error
