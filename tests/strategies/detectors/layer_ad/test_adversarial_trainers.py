"""LayerAD in a federation whose last three clients train with TRADES."""

from dataclasses import replace

import numpy as np
import pytest

from fed_app.strategies import Probe, Updates
from fed_app.strategies.detectors import LayerADDetector
from fed_app.strategies.detectors.layer_ad.adversarial_trainers import find_adversarial_trainers
from fed_app.strategies.detectors.layer_ad.measurement import SignalSet
from fed_app.strategies.probe import compute_log_softmax

EPSILON, BETA, LEARNING_RATE = 0.1, 10, 0.05
TRAINERS = [7, 8, 9]


def train_with_trades(federation, client, rng, attack=None):
    """Descend CE(p, y) + β CE(p', p), with one gradient sign step and p as a constant target."""
    model, probe = federation.model, federation.probe
    shard, labels = federation.build_shard(federation.shards[client], attack)
    for batch in np.array_split(rng.permutation(np.tile(np.arange(len(labels)), 3)), 18):
        inputs, network = shard[batch], probe.load(model)
        clean = np.exp(compute_log_softmax(network(inputs)[0]))
        logits, backward = network(inputs + rng.uniform(-0.01, 0.01, inputs.shape))
        attacked = inputs + EPSILON * np.sign(backward(np.exp(compute_log_softmax(logits)) - clean))
        fit = probe.compute_weight_gradients(model, inputs, np.eye(10)[labels[batch]])
        penalty = probe.compute_weight_gradients(model, attacked.astype("f"), clean)
        model = [a - LEARNING_RATE * (fit[i] + BETA * penalty[i]) for i, a in enumerate(model)]
    return [array.astype("f").ravel() for array in model]


def iterate_rounds(federation, round_count, attack=None, attacker_count=0, *, has_cover=False):
    """Yield each round's updates, and then average those of the honest clients."""
    rng = np.random.default_rng(federation.seed)
    for _ in range(round_count):
        updates = federation.train_clients(attack, attacker_count)
        models = [*updates.models[: TRAINERS[0]]]
        models += [train_with_trades(federation, client, rng) for client in TRAINERS]
        for client in range(attacker_count * has_cover):
            models[client] = train_with_trades(federation, client, rng, attack)
        yield replace(updates, models=models)
        means = (np.mean(layer, axis=0) for layer in zip(*models[attacker_count:], strict=True))
        federation.model = [
            m.reshape(a.shape) for m, a in zip(means, federation.model, strict=True)
        ]


def find_trainers(probe, updates):
    signals = SignalSet(probe=probe, anchor_fn=None, output_layer=None, max_clients=10)
    context = signals.build_context(updates, (), np.random.default_rng(0))
    return np.flatnonzero(find_adversarial_trainers(context)).tolist()


def test_option_keeps_adversarial_trainers(federation_class):
    federation = federation_class()
    detectors = [
        LayerADDetector(probe=federation.probe, adversarial_training=is_enabled, seed=0)
        for is_enabled in (False, True)
    ]
    rounds = iterate_rounds(federation, 12)
    trust = np.array([[detector.detect(u).trust for detector in detectors] for u in rounds])
    assert not trust[-1, 0, TRAINERS].any()
    assert trust[:, 1].all()


@pytest.mark.parametrize("attack", ["backdoor", "noise", "sign-flip", "label-flip"])
def test_attackers_are_excluded_beside_adversarial_trainers(federation_class, attack):
    federation = federation_class()
    detector = LayerADDetector(probe=federation.probe, adversarial_training=True, seed=0)
    trust = np.array([detector.detect(u).trust for u in iterate_rounds(federation, 6, attack, 3)])
    assert trust[-1].tolist() == [0] * 3 + [1] * 7


@pytest.mark.parametrize("seed", range(3))
def test_attackers_that_train_adversarially_are_separated_from_trainers(federation_class, seed):
    federation = federation_class(seed=seed)
    detector = LayerADDetector(probe=federation.probe, adversarial_training=True, seed=0)
    rounds = iterate_rounds(federation, 10, "backdoor", 3, has_cover=True)
    trust = np.array([detector.detect(updates).trust for updates in rounds])
    assert not trust[:, :3].any()
    assert trust[:, TRAINERS].mean() > 0.9


def test_only_adversarial_training_is_recognized(federation_class):
    federation = federation_class()
    for updates in iterate_rounds(federation, 5, "label-flip", 3):
        trainers = find_trainers(federation.probe, updates)
    assert trainers == TRAINERS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0.0, 1e30])
def test_constant_or_overflowed_model_is_not_recognized(federation_class, scale):
    federation = federation_class()
    updates = Updates.of({"a": [scale * array for array in federation.model]}, federation.model)
    assert find_trainers(federation.probe, updates) == []


def test_nobody_is_recognized_without_input_gradients(federation_class):
    federation = federation_class()
    *_, updates = iterate_rounds(federation, 2)
    probe = federation.probe
    forward_probe = Probe(probe.inputs, probe.labels, lambda m: lambda x: probe.load(m)(x)[0])
    assert find_trainers(None, updates) == find_trainers(forward_probe, updates) == []
