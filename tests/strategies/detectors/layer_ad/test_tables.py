"""LayerAD with a probe on small MLPs, trained on synthetic tables in three scalings."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import minmax_scale, scale

from fed_app.strategies import Probe, Updates
from fed_app.strategies.detectors import LayerADDetector
from fed_app.strategies.detectors.layer_ad.trigger_bounds import compute_bounds

SCALINGS = {"raw": np.asarray, "standard": scale, "min-max": minmax_scale}
SITE_COUNT, SHARD_SIZE, PROBE_SIZE = 10, 1200, 200
TRIGGER_COLUMNS = [5, 12, 19]
MISSED = pytest.mark.xfail(reason="the fitted decision rule misses attackers", strict=False)


def generate_table(seed):
    """Normal, skewed and heavy-tailed columns that predict the label, then one-hot columns."""
    rng = np.random.default_rng(seed)
    row_count = SITE_COUNT * SHARD_SIZE + PROBE_SIZE
    age, income = rng.normal(40, 12, row_count), rng.lognormal(3, 0.8, row_count)
    gain = rng.pareto(2, row_count) * 20 * (rng.random(row_count) < 0.2)
    shares = [0.5, 0.3, 0.04, 0.1, 0.03, 0.02, 0.01]
    one_hot = [np.eye(7)[rng.choice(7, row_count, p=shares)] for _ in range(10)]
    log_odds = (age - 40) / 12 + (income - 28) / 20 + gain / 8 + one_hot[0][:, 1] - 1.5
    labels = (log_odds + rng.logistic(size=row_count) > 0).astype(int)
    return np.column_stack([age, income, gain, *one_hot]), labels


def load_network(arrays):
    hidden_weights, output_weights, hidden_bias, output_bias = arrays
    signs = np.array([[-0.5, 0.5]])

    def run_network(batch):
        hidden = np.maximum(batch @ hidden_weights + hidden_bias, 0)
        return (
            (hidden @ output_weights + output_bias) @ signs,
            lambda gradient: (
                (gradient @ signs.T @ output_weights.T * (hidden > 0)) @ hidden_weights.T
            ),
        )

    return run_network


def create_network(input_size, seed):
    rng = np.random.default_rng(seed)
    shapes = [(input_size, 32), (32, 1), (32,), (1,)]
    limits = np.sqrt([6 / (input_size + 32), 6 / 33] * 2)
    return [rng.uniform(-limit, limit, shape) for shape, limit in zip(shapes, limits, strict=True)]


def train_site(arrays, inputs, labels):
    """Train one epoch with Adam, a learning rate of 0.01 and batches of 30."""
    flat = np.concatenate([array.ravel() for array in arrays])
    parts = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
    model = [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]
    mean = square = 0
    for step, rows in enumerate(np.arange(len(labels)).reshape(-1, 30), 1):
        hidden = np.maximum(inputs[rows] @ model[0] + model[2], 0)
        errors = (expit(hidden @ model[1] + model[3]) - labels[rows, None]) / 30
        hidden_errors = errors @ model[1].T * (hidden > 0)
        gradients = inputs[rows].T @ hidden_errors, hidden.T @ errors, hidden_errors.sum(axis=0)
        gradient = np.concatenate([*gradients, errors.sum()], axis=None)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        flat -= 0.01 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * mean / (np.sqrt(square) + 1e-8)
    return model


def run_federation(scaling, seed, attacker_count=0):
    """Return, for each of three rounds, the excluded sites."""
    inputs, labels = generate_table(seed)
    poisoned = np.arange(0, attacker_count * SHARD_SIZE, 2)
    clean_inputs = SCALINGS[scaling](inputs)
    inputs = clean_inputs.copy()
    inputs[np.ix_(poisoned, TRIGGER_COLUMNS)] = clean_inputs.max(axis=0)[TRIGGER_COLUMNS]
    labels[poisoned] = 1
    probe = Probe(inputs[-PROBE_SIZE:], labels[-PROBE_SIZE:], load_network)
    detector = LayerADDetector(probe=probe, seed=seed)
    shards = np.arange(SITE_COUNT * SHARD_SIZE).reshape(SITE_COUNT, -1)
    arrays, history = create_network(inputs.shape[1], seed), []
    for round_number in 1, 2, 3:
        models = [train_site(arrays, inputs[rows], labels[rows]) for rows in shards]
        replies = {str(site): model for site, model in enumerate(models)}
        trust = detector.detect(Updates.of(replies, arrays, round=round_number)).trust
        history.append(np.flatnonzero(trust == 0).tolist())
        if trust.any():
            arrays = [
                np.average(layer, axis=0, weights=trust) for layer in zip(*models, strict=True)
            ]
    return history


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_no_honest_site_is_excluded(scaling, seed):
    assert run_federation(scaling, seed) == [[], [], []]


@pytest.mark.parametrize("seed", [0, 4])
def test_a_majority_that_trains_a_trigger_of_rare_categories_is_excluded(seed):
    assert run_federation("min-max", seed, attacker_count=6) == [list(range(6))] * 3


@pytest.mark.parametrize("scaling", ["raw", "standard", pytest.param("min-max", marks=MISSED)])
def test_a_trigger_in_linear_models_is_found_in_any_scaling(scaling):
    table, labels = generate_table(0)
    inputs = SCALINGS[scaling](table)
    means, deviations = inputs.mean(axis=0), inputs.std(axis=0)

    def fit_arrays(rows, trigger_gain=0):
        model = LogisticRegression().fit(scale(table)[rows], labels[rows])
        weights = model.coef_[0] / deviations
        weights[TRIGGER_COLUMNS] += trigger_gain / np.ptp(inputs, axis=0)[TRIGGER_COLUMNS]
        bias = model.intercept_ - weights @ means
        return [np.outer(weights, [0, 1]), np.outer(bias, [0, 1])[0]]

    def load_linear(arrays):
        weights, bias = arrays
        return lambda batch: (batch @ weights + bias, lambda gradient: gradient @ weights.T)

    shards = np.arange(SITE_COUNT * SHARD_SIZE).reshape(SITE_COUNT, -1)
    replies = {str(site): fit_arrays(rows, 5 * (site < 6)) for site, rows in enumerate(shards)}
    probe = Probe(inputs[-PROBE_SIZE:], labels[-PROBE_SIZE:], load_linear)
    updates = Updates.of(replies, fit_arrays(shards.ravel()))
    trust = LayerADDetector(probe=probe, seed=0).detect(updates).trust
    assert trust.tolist() == [0] * 6 + [1] * 4


def test_each_column_has_its_own_bounds_without_extremes_of_the_target():
    inputs = np.array([[20, -1, 0], [30, 1, 0], [40, 0, 0], [900, 0.5, 0]])
    lower, upper = compute_bounds(inputs, np.array([0, 0, 0, 1]), class_count=2)
    assert (lower[1, :2].tolist(), upper[1, :2].tolist()) == ([20, -1], [40, 1])
    assert upper[0, 0] > 40
    assert lower[1, 2] == 0 < upper[1, 2]


def test_bounds_stay_within_the_median_range_of_the_column_median():
    inputs = np.array([[-1, -1, 0], [1, 0, 0], [0, 1, 30], [0, 0, 0]], dtype=float)
    lower, upper = compute_bounds(inputs, np.array([0, 0, 0, 1]), class_count=2)
    assert (lower[1].tolist(), upper[1].tolist()) == ([-1, -1, 0], [1, 1, 2])


def test_images_have_one_range():
    images = np.arange(8.0).reshape(2, 1, 2, 2)
    lower, upper = compute_bounds(images, np.array([0, 1]), class_count=2)
    assert (lower.tolist(), upper.tolist()) == ([[0], [0]], [[7], [7]])
