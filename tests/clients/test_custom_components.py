"""Attacks, triggers and adversarial losses given as import paths, in simulations and on nodes."""

import json
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn
from torch.nn.functional import cross_entropy

from fed_app.attacks.attack import Attack
from fed_app.clients.deployed import DeployedNode
from fed_app.clients.simulated import build_simulated_client
from fed_app.config.components.losses import is_adversarial_loss
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.storage.run_directory import RunDirectory
from fed_app.training.adversarial_losses import generate_adversarial_examples

ATTACK = {"attack.name": "custom:SwapLabels"}
TRIGGER = {"attack.name": "backdoor", "attack.trigger": "custom:build_stripe", "attack.target": 2}
LOSS = {"adversarial.loss": "custom:compute_mixed_loss"}
MODEL = {"model.name": "custom:build_linear"}
SERVER_SETTINGS = {
    "data.name": "npz",
    "data.classes": "0,1,2",
    "data.shape": "6",
    "model.name": "mlp",
    "train.epochs": 1,
}


@dataclass
class SwapLabels(Attack):
    first: int = 0
    second: int = 1

    def transform_job(self, job, context):
        labels = job.labels.clone()
        labels[job.labels == self.first] = self.second
        labels[job.labels == self.second] = self.first
        return replace(job, labels=labels)


def build_stripe(context, width=1):
    def apply_trigger(inputs, rng):
        triggered = inputs.clone()
        triggered[..., :width] = 1.0
        return triggered

    return apply_trigger


def compute_mixed_loss(model, inputs, labels, settings, weight=0.5):
    examples = generate_adversarial_examples(model, inputs, labels, settings)
    clean_loss = cross_entropy(model(inputs), labels)
    return (1 - weight) * clean_loss + weight * cross_entropy(model(examples), labels)


def build_linear(input_shape, num_classes, bias=True):
    return nn.Linear(input_shape[0], num_classes, bias=bias)


@pytest.fixture(autouse=True)
def custom_module(monkeypatch):
    components = SwapLabels, build_stripe, compute_mixed_loss, build_linear
    module = SimpleNamespace(**{component.__name__: component for component in components})
    monkeypatch.setitem(sys.modules, "custom", module)


@pytest.fixture
def node_config(tmp_path):
    inputs = np.random.default_rng(0).random((30, 6))
    np.savez(tmp_path / "node.npz", x=inputs, y=np.arange(30) % 3)
    return {"data.path": str(tmp_path / "node.npz")}


def build_message_config(overrides):
    scenario = to_scenario(SERVER_SETTINGS | overrides)
    return {"round": 1, "scenario": scenario.model_dump_json(by_alias=True)}


def fit_node(node_config, server_overrides):
    """Return the bytes of the reply's arrays, and the declared loss."""
    node, config = DeployedNode(7, node_config), build_message_config(server_overrides)
    resources = node.load_resources(config)
    arrays, _, metrics = node.fit(resources.task.get_arrays(resources.model), config)
    return b"".join(array.tobytes() for array in arrays), metrics["declared_loss"]


def fit_simulated_attacker(settings):
    client = build_simulated_client(to_scenario(settings | {"attack.share": 1.0}), 0, 1)
    rng = np.random.default_rng(0)
    shapes = [array.shape for array in client.task.get_arrays(client.model)]
    global_arrays = [rng.standard_normal(shape, np.float32) / 10 for shape in shapes]
    return b"".join(array.tobytes() for array in client.fit(global_arrays, {"round": 1})[0])


@pytest.mark.parametrize(
    ("component", "default_options", "other_options"),
    [
        (ATTACK, "second = 1", "second = 2"),
        (TRIGGER, "width = 1", "width = 3"),
        (TRIGGER | {"attack.trigger": "blended"}, "opacity = 0.2", "opacity = 0.5"),
        (TRIGGER | {"attack.trigger": "optimized"}, "side = 5, steps = 200", "side = 1"),
    ],
)
def test_attack_options_apply_in_simulation_and_on_node(
    tiny_settings, node_config, component, default_options, other_options
):
    variants = [
        component | {"attack.options": text} for text in ("", default_options, other_options)
    ]
    simulated = [fit_simulated_attacker(tiny_settings | settings) for settings in variants]
    deployed = [fit_node(node_config | settings, {}) for settings in variants]
    assert simulated[0] == simulated[1] != simulated[2]
    assert deployed[0] == deployed[1] != deployed[2]


def test_evasions_apply_to_custom_attack(tiny_settings):
    unconstrained = fit_simulated_attacker(tiny_settings | ATTACK)
    assert fit_simulated_attacker(tiny_settings | ATTACK | {"attack.mask": 0.5}) != unconstrained


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack.name": "custom:build_stripe"}, "must be a subclass"),
        (ATTACK | {"attack.options": "third = 2"}, "'third'"),
        (TRIGGER | {"attack.options": "height = 2"}, "'height'"),
        ({"attack.trigger": "blended", "attack.options": "opacity = 2"}, "opacity = 2"),
        ({"attack.trigger": "optimized", "attack.options": "side = 0"}, "side = 0"),
        ({"attack.cover": "train", "adversarial.options": "beta = -1"}, "beta = -1"),
    ],
)
def test_invalid_component_error_names_cause(tiny_settings, settings, message):
    with pytest.raises(FedwardError, match=message):
        fit_simulated_attacker(tiny_settings | settings)


def test_custom_loss_counts_as_adversarial_in_metrics(tiny_settings, run_in_process, tmp_path):
    overrides = {"rounds": 1, "adversarial.rate": 0.25, "defense.name": "fedavg"}
    run_directory = RunDirectory.claim_for_scenario(
        to_scenario(tiny_settings | LOSS | overrides), tmp_path
    )
    run_in_process(run_directory)
    assert run_directory.read_summary()["selection_accuracy"] == 1
    assert (tmp_path / "clients.csv").read_text().count(LOSS["adversarial.loss"]) == 2


@pytest.mark.parametrize("declared_loss", ["standard", None, 1, "=1+1", "a:" + "b" * 300])
def test_is_adversarial_loss_rejects_other_values(declared_loss):
    assert not is_adversarial_loss(declared_loss)


@pytest.mark.parametrize("key", ["data.name", "model.name", "adversarial.loss"])
def test_node_rejects_unpinned_import_path(node_config, key):
    with pytest.raises(FedwardError, match=f"{key} = 'missing:name' is a custom import path"):
        fit_node(node_config, {key: "missing:name"})


@pytest.mark.parametrize("key", ["attack.name", "attack.trigger", "defense.name"])
def test_node_ignores_server_import_path_of_unused_component(node_config, key):
    config = node_config | {"attack.name": "backdoor", "attack.target": 2}
    assert fit_node(config, {key: "missing:name"}) == fit_node(config, {})


@pytest.mark.parametrize("options", ["path = 'other'", {"path": "other"}])
@pytest.mark.parametrize("group", ["data", "attack"])
def test_server_cannot_set_node_only_options(node_config, group, options):
    tables = json.loads(build_message_config({})["scenario"])
    tables[group]["options"] = options
    resources = DeployedNode(7, node_config).load_resources({"scenario": json.dumps(tables)})
    assert getattr(resources.scenario, group).options == ""


@pytest.mark.parametrize(
    ("component", "options"),
    [(MODEL, {"model.options": "bias = false"}), (LOSS, {"adversarial.options": "weight = 0.9"})],
)
def test_options_of_pinned_import_path_come_from_node_only(node_config, component, options):
    config = node_config | component | {"adversarial.attacked": True}
    with pytest.raises(FedwardError, match="configures the custom import path"):
        fit_node(config, component | options)
    default_reply = fit_node(config, component)
    assert default_reply[1] == component.get("adversarial.loss", "trades")
    assert fit_node(config | options, component | options) != default_reply
    # The server's options are for a built-in component, so the node's custom component ignores
    # them.
    assert fit_node(config, options) == default_reply


def test_server_sets_options_of_builtin_loss(node_config):
    config = node_config | {"adversarial.attacked": True}
    assert fit_node(config, {"adversarial.options": "beta = 1"}) != fit_node(config, {})
