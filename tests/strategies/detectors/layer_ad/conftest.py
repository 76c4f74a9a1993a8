"""A federation that trains a NumPy MLP, since the decision rule is fitted on trained updates."""

from functools import cache

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fed_app.strategies import Probe, Updates

TARGET_CLASS = 2
TRIGGER_PIXELS = [0, 8, 16, 24]  # The left edge, which is 0 in almost every image.
SHAPES = [(32, 64), (32,), (10, 32), (10,)]


@cache
def load_samples():
    inputs, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return (inputs[order] / 16).astype("f"), labels[order]


def run_forward_pass(model, batch):
    hidden = np.maximum(batch @ model[0].T + model[1], 0)
    return hidden, hidden @ model[2].T + model[3]


def load_network(model):
    def run_network(batch):
        hidden, logits = run_forward_pass(model, batch)
        return logits, lambda gradient: (gradient @ model[2] * (hidden > 0)) @ model[0]

    return run_network


def compute_layer_inputs(model, batch):
    return {0: batch, 2: run_forward_pass(model, batch)[0]}


def compute_weight_gradients(model, batch, targets):
    hidden, logits = run_forward_pass(model, batch)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    errors = ((odds / odds.sum(axis=1, keepdims=True) - targets) / len(batch)).astype("f")
    hidden_errors = errors @ model[2] * (hidden > 0)
    gradients = hidden_errors.T @ batch, hidden_errors.sum(0), errors.T @ hidden, errors.sum(0)
    return dict(enumerate(gradients))


def stamp_trigger(inputs):
    stamped = inputs.copy()
    stamped[:, TRIGGER_PIXELS] = 1
    return stamped


class DigitsFederation:
    """Clients with shards of 8 × 8 digits. The server has 200 samples, and 297 are for testing."""

    def __init__(self, client_count=10, seed=0, concentration=None):
        self.seed, self.round = seed, 0
        self.inputs, self.labels = load_samples()
        rng = np.random.default_rng(seed)
        self.model = [rng.normal(0, 0.15, shape).astype("f") for shape in SHAPES]
        self.shards = np.array_split(500 + rng.permutation(1297), client_count)
        if concentration:
            shares = rng.dirichlet([concentration] * client_count, 10)
            owners = np.array([rng.choice(client_count, p=shares[c]) for c in self.labels[500:]])
            self.shards = [500 + np.flatnonzero(owners == i) for i in range(client_count)]
        self.probe = Probe(
            self.inputs[:200],
            self.labels[:200],
            load_network,
            compute_layer_inputs=compute_layer_inputs,
            compute_weight_gradients=compute_weight_gradients,
        )

    def build_shard(self, rows, attack=None):
        inputs, labels = self.inputs[rows], self.labels[rows]
        if attack == "backdoor":
            inputs[::2], labels[::2] = stamp_trigger(inputs[::2]), TARGET_CLASS
        elif attack == "label-flip":
            labels = 9 - labels
        return inputs, labels

    def train_model(self, model, rows, attack=None):
        rng = np.random.default_rng([self.seed, self.round, rows[0]])
        inputs, labels = self.build_shard(rows, attack)
        trained, targets = model, np.eye(10)[labels]
        for _ in range(3):
            for batch in np.array_split(rng.permutation(len(rows)), -(-len(rows) // 22)):
                gradients = compute_weight_gradients(trained, inputs[batch], targets[batch])
                trained = [array - 0.3 * gradients[i] for i, array in enumerate(trained)]
        if attack == "noise":
            return [(a + rng.normal(0, 0.1, a.shape)).astype("f") for a in model]
        if attack == "sign-flip":
            return [2 * before - after for before, after in zip(model, trained, strict=True)]
        return trained

    def train_server_model(self, _, model):
        return self.train_model(model, np.arange(200))

    def train_clients(self, attack=None, attacker_count=0):
        """Start the next round, in which the first `attacker_count` clients run `attack`."""
        self.round += 1
        models = {
            str(i): self.train_model(self.model, rows, attack if i < attacker_count else None)
            for i, rows in enumerate(self.shards)
        }
        weights = list(map(len, self.shards))
        return Updates.of(models, self.model, weights=weights, round=self.round)

    def run_rounds(self, defense, round_count, attack=None, attacker_count=0):
        """Return each round's verdict."""
        verdicts = []
        for _ in range(round_count):
            verdicts.append(defense(self.train_clients(attack, attacker_count)))
            self.model = verdicts[-1].model
        return verdicts

    def measure_accuracy(self):
        logits = run_forward_pass(self.model, self.inputs[200:497])[1]
        return (logits.argmax(axis=1) == self.labels[200:497]).mean()

    def measure_attack_success(self):
        inputs = self.inputs[200:497][self.labels[200:497] != TARGET_CLASS]
        logits = run_forward_pass(self.model, stamp_trigger(inputs))[1]
        return (logits.argmax(axis=1) == TARGET_CLASS).mean()


@pytest.fixture(scope="session")
def federation_class():
    return DigitsFederation
