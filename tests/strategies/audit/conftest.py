"""scikit-learn MLPs on 8 × 8 digits, with probes that are written in NumPy."""

import warnings
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

from fed_app.strategies import Probe, sklearn_probe

TARGET_CLASS = 2
TRIGGER_PIXELS = [0, 8, 16, 24, 32, 40, 48, 56]  # The left edge, which is 0 in almost every image.


def stamp_patch(inputs):
    return np.where(np.isin(np.arange(64), TRIGGER_PIXELS), 1, inputs).astype("f")


def compute_hidden(model, batch):
    return np.maximum(batch.reshape(len(batch), -1) @ model[0].T + model[1], 0)


def build_probe(inputs, labels, task):
    def load_network(model):
        def run_network(batch):
            hidden = compute_hidden(model, batch)
            return (
                hidden @ model[2].T + model[3],
                lambda gradient: (gradient @ model[2] * (hidden > 0) @ model[0]).reshape(
                    batch.shape
                ),
            )

        return run_network

    def compute_layer_inputs(model, batch):
        return {0: batch.reshape(len(batch), -1), 2: compute_hidden(model, batch)}

    def compute_weight_gradients(model, batch, targets):
        rows, hidden = compute_layer_inputs(model, batch).values()
        outputs = hidden @ model[2].T + model[3]
        errors = ((outputs if task == "regression" else softmax(outputs, 1)) - targets) / len(rows)
        hidden_errors = errors @ model[2] * (hidden > 0)
        gradients = hidden_errors.T @ rows, hidden_errors.sum(0), errors.T @ hidden, errors.sum(0)
        return dict(enumerate(gradients))

    return Probe(
        inputs,
        labels,
        load_network,
        task=task,
        compute_layer_inputs=compute_layer_inputs,
        compute_weight_gradients=compute_weight_gradients,
    )


@cache
def train_case(*, is_backdoored, seed=0, task="classification", shape=(64,)):
    """Train on 1,197 digits. The probes hold 400 others, and 200 remain for testing."""
    inputs, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    inputs, labels = (inputs[order] / 16).astype("f"), labels[order]
    is_regression = task == "regression"
    labels = (labels - 4.5) / 3 if is_regression else labels
    train_inputs, train_labels = inputs[600:].copy(), labels[600:].copy()
    if is_backdoored:
        train_inputs[::4] = stamp_patch(train_inputs[::4])
        train_labels[::4] = train_labels[::4] - 5 if is_regression else TARGET_CLASS
    estimator = (MLPRegressor if is_regression else MLPClassifier)(
        hidden_layer_sizes=(32,), learning_rate_init=0.01, max_iter=20, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(train_inputs, train_labels)
    (first, second), (first_bias, second_bias) = estimator.coefs_, estimator.intercepts_
    return SimpleNamespace(
        arrays=[first.T.copy(), first_bias, second.T.copy(), second_bias],
        probe=build_probe(inputs[:400].reshape(-1, *shape), labels[:400], task),
        sklearn_arrays=estimator.coefs_ + estimator.intercepts_,
        sklearn_probe=sklearn_probe(estimator, inputs[:400], labels[:400]),
        test_inputs=inputs[400:600],
        triggered_inputs=stamp_patch(inputs[400:600]),
        test_labels=labels[400:600],
        target=0 if is_regression else TARGET_CLASS,
        trigger_pixels=TRIGGER_PIXELS,
    )


@pytest.fixture(scope="session", name="train_case")
def get_train_case():
    return train_case
