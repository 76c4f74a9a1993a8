"""Finds combinations of settings that are individually valid but mutually incompatible."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fed_app.config.attack_conflicts import find_attack_conflicts
from fed_app.config.components import DATASETS, TRIGGERS
from fed_app.config.groups.attack import Attack

if TYPE_CHECKING:
    from fed_app.config.scenario import Scenario

TEXT_TRIGGERS = ("word", "sentence")
REGRESSION_DATASETS = ("csv", "flwr-datasets", "npz", "text")
TABLE_DATASETS = ("csv", "cicmaldroid-features")


def find_conflicts(scenario: Scenario) -> Iterator[str]:
    """Yield an error message for each conflict in `scenario`."""
    yield from _find_task_conflicts(scenario)
    yield from _find_model_conflicts(scenario)
    yield from _find_input_conflicts(scenario)
    yield from find_attack_conflicts(scenario, is_table=scenario.data.name in TABLE_DATASETS)


def _list_adversarial_keys(scenario: Scenario) -> list[str]:
    """Return the keys that enable PGD, which requires classification and continuous inputs."""
    is_enabled = {
        "adversarial.rate": scenario.adversarial.rate > 0,
        "adversarial.test-every": scenario.adversarial.test_every > 0,
        "attack.cover": scenario.attack.cover != "none",
        "defense.cohorts": scenario.defense.uses_cohorts,
        "defense.name = 'sfat'": scenario.defense.name == "sfat",
    }
    return [key for key in is_enabled if is_enabled[key]]


def _find_task_conflicts(scenario: Scenario) -> Iterator[str]:
    attack, data, defaults = scenario.attack, scenario.data, Attack()
    if scenario.task == "regression":
        for key in _list_adversarial_keys(scenario):
            yield f"{key} needs classes for PGD, but task = 'regression'."
        if attack.target != defaults.target:
            yield "attack.target names a class. With task = 'regression', set attack.shift."
        if data.classes:
            yield "task = 'regression' has no classes. Remove data.classes."
        if data.name in DATASETS and data.name not in REGRESSION_DATASETS:
            yield f"data.name = {data.name!r} has class labels, but task = 'regression'."
        if data.label_mean and not data.label_std:
            yield "data.label-mean needs data.label-std above 0."
    else:
        if attack.shift != defaults.shift:
            yield "attack.shift needs task = 'regression'. For a class, set attack.target."
        if data.label_mean or data.label_std:
            yield "data.label-mean and data.label-std need task = 'regression'."


def _find_model_conflicts(scenario: Scenario) -> Iterator[str]:
    model, data_name = scenario.model, scenario.data.name
    if data_name == "text" and not model.hugging_face_name:
        yield "data.name = 'text' needs model.name = 'hf:ORG/NAME', whose tokenizer encodes it."
    if model.hugging_face_name and data_name in DATASETS and data_name != "text":
        yield f"model.name = {model.name!r} needs data.name = 'text', not {data_name!r}."
    if model.lora_rank and not model.hugging_face_name:
        yield f"model.lora-rank needs model.name = 'hf:ORG/NAME', not {model.name!r}."
    if model.lora_rank and model.trainable == "head":
        yield "model.trainable = 'head' needs model.lora-rank = 0."


def _find_input_conflicts(scenario: Scenario) -> Iterator[str]:
    trigger, is_text = scenario.attack.trigger, bool(scenario.model.hugging_face_name)
    if scenario.train.augmentation != "none" and (is_text or scenario.data.name in TABLE_DATASETS):
        yield f"train.augmentation = {scenario.train.augmentation!r} needs images."
    data = scenario.data
    if (data.categories or data.site_column) and data.name in DATASETS and data.name != "csv":
        yield f"data.categories and data.site-column need data.name = 'csv', not {data.name!r}."
    if not is_text:
        if trigger in TEXT_TRIGGERS:
            yield f"attack.trigger = {trigger!r} needs data.name = 'text'."
        return
    for key in _list_adversarial_keys(scenario):
        yield f"{key} needs continuous inputs for PGD, but text is token ids."
    if scenario.data.shift_share:
        yield "data.shift-share needs continuous inputs, but text is token ids."
    if trigger in TRIGGERS and trigger not in (Attack().trigger, *TEXT_TRIGGERS):
        yield f"attack.trigger = {trigger!r} does not apply to text. Use 'word' or 'sentence'."
