"""Tests SFAT's weighting on linear classifiers, whose worst-case loss has a closed form."""

import numpy as np
import pytest

from fed_app.strategies import Probe
from fed_app.strategies.rollback import ROLLED_BACK
from fed_app.strategies.rules import MedianRule, SfatRule

# Feature 0 separates the classes by 0.4, and feature 1 by 0.1. The last two rows set the range.
INPUTS = np.float32([[0.3, 0.45], [0.7, 0.55], [0, 0], [1, 1]])
LABELS = np.array([0, 1, 0, 1])
FRAGILE, ROBUST, UNTRAINED = (0, 100), (10, 0), (0, 0)


def load_linear_model(arrays):
    (weights,) = arrays
    return lambda inputs: ((inputs - 0.5) @ weights, lambda gradient: np.outer(gradient, weights))


PROBE = Probe(INPUTS, LABELS, load_linear_model)


@pytest.mark.parametrize(("epsilon", "favored"), [(0, 0), (0.1, 1), (0.5, 2)])
def test_sfat_favors_lowest_adversarial_loss(flower_api, epsilon, favored):
    points, counts = np.array([FRAGILE, ROBUST, UNTRAINED]), [10, 20, 30]
    strategy = flower_api.create_strategy("Sfat", probe=PROBE, epsilon=epsilon)
    result = flower_api.aggregate_points(strategy, points, counts)
    weights = counts * np.where(np.arange(3) == favored, 1.2, 1)
    assert result == pytest.approx(np.average(points, axis=0, weights=weights))
    margins = (np.abs(INPUTS - 0.5) - epsilon) @ points.T
    scores = [record.score for record in strategy.verdict.clients]
    assert scores == pytest.approx(np.logaddexp(0, -margins).mean(axis=0), abs=1e-4)


def test_sfat_attack_stays_within_input_range(classic_api):
    probe = Probe(INPUTS[2:], LABELS[2:], load_linear_model)
    strategy = classic_api.create_strategy("Sfat", probe=probe, epsilon=0.1)
    classic_api.aggregate_points(strategy, [(-2, 0), ROBUST])
    assert strategy.verdict.clients[0].score == pytest.approx(np.logaddexp(0, 1))


def test_sfat_never_favors_model_with_nan_outputs(classic_api):
    def load_model(arrays):
        return load_linear_model([np.where(arrays[0] < 0, np.nan, arrays[0])])

    probe = Probe(INPUTS, LABELS, load_model)
    strategy = classic_api.create_strategy("Sfat", probe=probe, epsilon=0.1, weight_ratio=3)
    assert classic_api.aggregate_points(strategy, [(-4, 0), (8, 0)]) == pytest.approx([5, 0])


def test_sfat_composes_with_layer_ad(message_api):
    strategy = message_api.create_strategy("LayerAD", trusted_clients=[1, 2, 3])
    strategy.defense.rule = SfatRule(probe=PROBE, epsilon=0.1, rule=strategy.defense.rule)
    result = message_api.aggregate_points(strategy, [FRAGILE, ROBUST, (0, 10)])
    # LayerAD's rule clips `FRAGILE` to 3 times the median norm.
    assert result == pytest.approx(np.array([1.2 * 10, 30 + 10]) / 3.2)
    strategy.load_state_dict(strategy.state_dict())
    # Blocking client 2 rolls back its contribution, and client 3 now has the lowest loss.
    strategy.untrust_client(2)
    strategy.block_client(2)
    message_api.aggregate_points(strategy, [FRAGILE, ROBUST, (0, 10)], round=2)
    weights = [record.weight for record in strategy.verdict.clients]
    assert weights == pytest.approx(np.array([1, 0, 1.2]) / 2.2)
    assert ROLLED_BACK in strategy.verdict.note


def test_sfat_rejects_probe_without_gradients(flower_api):
    probe = Probe(INPUTS, LABELS, lambda arrays: lambda inputs: inputs @ arrays[0])
    strategy = flower_api.create_strategy("Sfat", probe=probe, epsilon=0.1)
    with pytest.raises(ValueError, match="needs input gradients"):
        flower_api.aggregate_points(strategy, [FRAGILE, ROBUST])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("epsilon", -1),
        ("step_size", np.nan),
        ("steps", 0.5),
        ("weight_ratio", 0.5),
        ("rule", MedianRule()),
        ("probe", Probe(INPUTS.astype(int), LABELS, load_linear_model)),
    ],
)
def test_sfat_error_names_invalid_option(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        SfatRule(**{"probe": PROBE, "epsilon": 0.1, option: value})
