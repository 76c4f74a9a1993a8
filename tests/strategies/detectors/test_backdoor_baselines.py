"""Tests AlignIns, MARS, DeepSight and the robust learning rate against their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fed_app import strategies
from fed_app.strategies import Probe, Updates
from fed_app.strategies.detectors.align_ins import compute_sign_agreements
from fed_app.strategies.detectors.deep_sight import compute_output_ratios
from fed_app.strategies.detectors.mars import compute_top_energies
from fed_app.strategies.noise_inputs import sample_noise


def flatten_model(arrays):
    return np.concatenate([array.ravel() for array in arrays]).astype(float)


def build_updates(model, client_models, names=None):
    updates = Updates.of(dict(zip("abcdefghijkl", client_models, strict=False)), model)
    if names:
        updates.layout.names[:] = names
    return updates


@given(seed=st.integers(0, 1000))
def test_align_ins_matches_its_formula(flower_api, seed):
    model, replies = flower_api.create_federation(seed=seed)
    base = flatten_model(model)
    deltas = np.array([flatten_model(reply.arrays) - base for reply in replies.values()])
    norms, majority = np.linalg.norm(deltas, axis=1), np.sign(np.sign(deltas).sum(axis=0))
    top = np.argsort(-abs(deltas))[:, : int(0.3 * base.size)]
    agreements = np.take_along_axis(np.sign(deltas) == majority, top, axis=1).mean(axis=1)
    z_scores = [abs(x - np.median(x)) / x.std() for x in (deltas @ base / norms, agreements)]
    strategy = flower_api.create_strategy("AlignIns", sign_threshold=1.01)
    result = flower_api.run_round(strategy, model, replies)
    kept = (z_scores[0] < 1) & (z_scores[1] < 1.01)
    assert result.excluded == [str(row + 1) for row in np.flatnonzero(~kept)]
    bound = np.quantile(norms[kept], 0.5, method="lower")
    expected = (deltas * np.minimum(1, bound / norms)[:, None])[kept].mean(axis=0)
    np.testing.assert_allclose(flatten_model(result.model) - base, expected, atol=1e-7)


def test_sign_agreement_shares_ranks_among_tied_coordinates():
    rows = [[1.0, 1, 1, 1], [1, 1, 1, 1], [5, -1, 1, -1]]
    updates = build_updates([np.zeros(4)], [[np.array(row, float)] for row in rows])
    np.testing.assert_allclose(compute_sign_agreements(updates, 0.5), [1, 1, (1 + 1 / 3) / 2])


def test_robust_learning_rate_negates_coordinates_below_threshold(flower_api):
    points = [[1, 1, -1], [1, 1, -1], [1, 1, -1], [5, -1, 0]]
    strategy = flower_api.create_strategy("RobustLearningRate", threshold=3)
    actual = flower_api.aggregate_points(strategy, points, counts=[10, 10, 10, 20])
    np.testing.assert_allclose(actual, [2.6, -0.2, -0.6], rtol=1e-5)


@pytest.mark.parametrize(("count", "threshold"), [(4, 2), (10, 4), (20, 8), (40, 8), (100, 20)])
def test_robust_learning_rate_default_follows_client_count(classic_api, count, threshold):
    points = np.arange(count)[:, None] < [threshold, threshold - 1]
    actual = classic_api.aggregate_points(classic_api.create_strategy("RobustLearningRate"), points)
    assert np.sign(actual).tolist() == [1, -1]


def test_robust_learning_rate_rejects_threshold_above_client_count(flower_api):
    strategy = flower_api.create_strategy("RobustLearningRate", threshold=11)
    with pytest.raises(ValueError, match="lower threshold"):
        flower_api.run_round(strategy, *flower_api.create_federation())


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_mars_energy_is_singular_value_scaled_by_batch_norm(is_channels_last):
    random = np.random.default_rng(0)
    weight, scale = random.normal(size=(41, 4, 3, 3)), random.normal(size=41)
    variance = random.uniform(0.5, 2, 41)
    energies = np.linalg.norm(weight.reshape(41, 4, 9), 2, axis=(1, 2))
    energies *= abs(scale) / np.sqrt(variance + 1e-5)
    weight = weight.transpose(2, 3, 1, 0) if is_channels_last else weight
    model = [weight, scale, np.zeros(41), np.zeros(41), variance, np.ones((2, 41))]
    expected = energies[energies >= np.quantile(energies, 0.95)]
    np.testing.assert_allclose(
        compute_top_energies(build_updates(model, [model]), 0.05), [expected]
    )


def test_mars_energy_of_lora_adapter_is_row_norm_of_product():
    random = np.random.default_rng(0)
    model = [random.normal(size=(2, 7)), random.normal(size=(5, 2))]
    updates = build_updates(model, [model], ["q.lora_A.weight", "q.lora_B.weight"])
    expected = np.linalg.norm(model[1] @ model[0], axis=1)
    np.testing.assert_allclose(compute_top_energies(updates, 1.0), [expected])


@pytest.mark.parametrize("attacker_count", [0, 2, 7])
def test_mars_excludes_cluster_with_higher_energy(flower_api, attacker_count):
    model, replies = flower_api.create_federation()
    for client in range(1, attacker_count + 1):
        replies[client].arrays[0][3] += 0.2
    strategy = flower_api.create_strategy("Mars")
    result = flower_api.run_round(strategy, model, replies)
    assert result.excluded == [str(client) for client in range(1, attacker_count + 1)]
    assert all(r.startswith("high_backdoor_energy (distance=") for r in strategy.verdict.exclusions)


def load_linear_model(arrays):
    return lambda batch: batch @ arrays[0].T + arrays[1]


LINEAR_PROBE = Probe(np.array([[0.0] * 6, [1.0] * 6]), np.arange(2), load_linear_model)


@pytest.mark.parametrize(
    ("attacker_count", "reason"),
    [
        (2, "few_updated_classes (class_count=1, threshold=2.5)"),
        (6, "suspect_cluster (suspect_fraction=1, threshold=0.333)"),
    ],
)
def test_deep_sight_excludes_updates_of_few_classes(
    flower_api, reply_class, attacker_count, reason
):
    random, model = np.random.default_rng(0), [np.zeros((5, 6), "f"), np.zeros(5, "f")]
    replies = {
        client: reply_class([random.normal(0.1, 0.01, a.shape).astype("f") for a in model])
        for client in range(1, 15)
    }
    for client in range(1, attacker_count + 1):
        for array in replies[client].arrays:
            array[2] += 1
    strategy = flower_api.create_strategy("DeepSight", probe=LINEAR_PROBE, sample_count=20, seed=0)
    result = flower_api.run_round(strategy, model, replies)
    assert strategy.verdict.exclusions == {reason: [str(i + 1) for i in range(attacker_count)]}
    deltas = np.array([flatten_model(reply.arrays) for reply in replies.values()])
    norms = np.linalg.norm(deltas, axis=1, keepdims=True)
    clipped = deltas * np.minimum(1, np.quantile(norms, 0.5, method="lower") / norms)
    expected = clipped[attacker_count:].mean(axis=0)
    np.testing.assert_allclose(flatten_model(result.model), expected, atol=1e-6)


def test_output_ratios_are_mean_probability_ratios_on_noise():
    random = np.random.default_rng(0)
    base, client = ([random.normal(size=(5, 6)), random.normal(size=5)] for _ in range(2))
    noise = sample_noise(LINEAR_PROBE.inputs, 300, np.random.default_rng(1))
    new, old = (softmax(load_linear_model(model)(noise), axis=1) for model in (client, base))
    updates = build_updates(base, [client])
    actual = compute_output_ratios(updates, LINEAR_PROBE, 300, np.random.default_rng(1))
    np.testing.assert_allclose(actual, [(new / old).mean(axis=0)])


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("AlignIns", "top_fraction", 0),
        ("AlignIns", "sign_threshold", np.nan),
        ("Mars", "distance_threshold", -1),
        ("DeepSight", "sample_count", 0.5),
        ("DeepSight", "suspect_fraction", 2),
        ("RobustLearningRate", "threshold", 0.4),
    ],
)
def test_baseline_rejects_invalid_option(name, option, value):
    with pytest.raises(ValueError, match=option):
        getattr(strategies, name)(**{option: value})
