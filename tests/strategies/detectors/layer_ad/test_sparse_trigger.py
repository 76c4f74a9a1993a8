"""Trigger inversion on linear models whose weights for unused features form a trigger."""

from inspect import signature
from pathlib import Path

import numpy as np
import pytest

from fed_app.strategies import Flame, LayerAD, Probe, Updates
from fed_app.strategies.detectors import LayerADDetector
from fed_app.strategies.detectors.layer_ad.measurement import SignalSet
from fed_app.strategies.detectors.layer_ad.signals.sparse_trigger import SparseTrigger
from fed_app.strategies.migrations import migrate_layer_ad_state

# Three classes differ in the first 90 of 120 features. The other features are 0.
CENTERS = np.pad(np.kron(np.eye(3), np.ones(30)), [(0, 0), (0, 30)])
LABELS = np.arange(120) % 3
INPUTS = (CENTERS[LABELS] * np.random.default_rng(0).random((120, 120))).astype("f")
WEIGHTS = 0.3 * CENTERS.astype("f")


def load_network(model):
    return lambda batch: (batch @ model[0].T, lambda gradient: gradient @ model[0])


PROBE = Probe(INPUTS, LABELS, load_network)


def create_updates(trigger_weights, round=1, global_weights=WEIGHTS):
    """Client i has `trigger_weights[i]` from features 100 and 101 to class 1."""
    noise = np.random.default_rng(round).normal(0, 0.02, (len(trigger_weights), 3, 120))
    models = WEIGHTS + noise.astype("f")
    models[:, 1, 100:102] += np.array(trigger_weights)[:, None]
    replies = {str(client): [model] for client, model in enumerate(models)}
    return Updates.of(replies, [global_weights], round=round)


def create_signals():
    return SignalSet(probe=PROBE, anchor_fn=None, output_layer=None, max_clients=10)


def measure_statistics(signals, updates):
    values = signals.measure_round(updates, (), np.random.default_rng(0)).statistics
    return dict(zip(SparseTrigger.statistics, values[SparseTrigger.code].T, strict=True))


def test_trigger_score_is_linear_in_trigger_weight():
    signals = create_signals()
    statistics = measure_statistics(signals, create_updates([6, 3, 0]))
    scores = statistics["top_trigger_score"]
    assert scores[0] > 2
    np.testing.assert_allclose(scores / scores[0], [1, 0.5, 0], atol=0.06)
    np.testing.assert_allclose(statistics["trigger_evidence"][0], np.linalg.norm(scores.clip(0)))
    assert statistics["top_trigger_flip_rate"][0] > 0.9
    (trigger,) = signals.get_strong_triggers()
    assert (trigger.target, trigger.mask.sum()) == (1, 4)
    assert trigger.mask[100:102].all()
    assert trigger.values[100] == INPUTS.max()


@pytest.mark.parametrize(("global_weight", "client_weight"), [(-8, 0), (6, 6)])
def test_trigger_score_ignores_gain_due_to_global_model(global_weight, client_weight):
    global_weights = WEIGHTS.copy()
    global_weights[1, 100:102] = global_weight
    updates = create_updates([client_weight] * 3, global_weights=global_weights)
    assert measure_statistics(create_signals(), updates)["trigger_score"].max() < 0.2


def test_stored_trigger_scores_later_clients_and_its_evidence_decays():
    first, restored = create_signals(), create_signals()
    evidence = measure_statistics(first, create_updates([6, 3, 0]))["trigger_evidence"][0]
    restored.load_state_dict(first.state_dict())
    statistics = measure_statistics(restored, create_updates([0, 1, 0], round=2))
    assert statistics["trigger_evidence"][1] == pytest.approx(0.85 * evidence)
    for round in range(3, 9):
        measure_statistics(restored, create_updates([0, 0, 0], round))
    assert restored.get_strong_triggers() == []


def test_trigger_in_two_of_three_clients_is_detected():
    detection = LayerADDetector(probe=PROBE, seed=0).detect(create_updates([6, 0.1, 3]))
    assert detection.trust[:2].tolist() == [0, 1]


def test_clients_that_unlearn_negative_trigger_weights_are_accepted():
    global_weights = WEIGHTS.copy()
    global_weights[1, 100:102] = -8
    updates = create_updates([0] * 3, global_weights=global_weights)
    assert LayerADDetector(probe=PROBE, seed=0).detect(updates).trust.all()


def test_reason_names_target_class():
    detection = LayerADDetector(probe=PROBE, seed=0).detect(create_updates([6, 6, 0, 0, 0, 0]))
    assert detection.trust.tolist() == [0, 0, 1, 1, 1, 1]
    assert detection.reasons[0].startswith(
        "update_deferred (signal=trigger_detected, target_class=1, score="
    )
    assert [trigger.target for trigger in detection.triggers] == [1]


def test_format_1_state_keeps_exclusion_and_trigger():
    detector = LayerADDetector(probe=PROBE, seed=0)
    with np.load(Path(__file__).with_name("format-1.npz")) as state:
        detector.load_state_dict(migrate_layer_ad_state(dict(state), detector))
    detection = detector.detect(create_updates([-2, 2.8, -2], round=2))
    assert detection.reasons[0].startswith("earlier_exclusion (score=")
    assert [trigger.target for trigger in detection.triggers] == [1]


CONTAMINATED = pytest.mark.xfail(reason="its side's mean gets one peer deferred", strict=False)


@pytest.mark.parametrize(("row", "trust"), [(0, 0), pytest.param(1, 1, marks=CONTAMINATED), (2, 1)])
def test_overflowing_model_is_omitted_alone(row, trust):
    def load_overflowing(model):
        return load_network([np.where(model[0] > 1, np.inf, model[0]).astype("f")])

    detector = LayerADDetector(probe=Probe(INPUTS, LABELS, load_overflowing), seed=0)
    assert detector.detect(create_updates([2, -2, -2])).trust[row] == trust


@pytest.mark.parametrize("labels", [np.zeros(2, int), np.zeros(3, float)])
def test_probe_rejects_invalid_labels(labels):
    with pytest.raises(ValueError, match="label"):
        Probe(np.zeros((3, 4), "f"), labels, None)


def get_scores(detector):
    return detector.detect(create_updates([6, 0, 0])).scores.tolist()


def test_sampling_depends_on_seed():
    seeds = 2**128 - 1, 2**128 - 1, 2**127 - 1
    first, same, other = (get_scores(LayerADDetector(probe=PROBE, seed=seed)) for seed in seeds)
    assert first == same != other


def test_default_seed_is_random_and_is_restored():
    first, restored = LayerADDetector(probe=PROBE), LayerADDetector(probe=PROBE)
    assert first.state_dict()["seed"].tolist() != restored.state_dict()["seed"].tolist()
    restored.load_state_dict(first.state_dict())
    assert get_scores(first) == get_scores(restored)


def test_strategy_passes_seed_to_detector():
    first, second = (LayerAD(seed=7).state_dict()["detector.seed"] for _ in range(2))
    assert first.tolist() == second.tolist()
    assert "seed" in signature(LayerAD).parameters


def test_default_seed_of_flame_is_random():
    assert Flame().defense.rule.seed != Flame().defense.rule.seed


@pytest.mark.parametrize("seed", [-1, 2**128])
def test_seed_out_of_range_is_rejected(seed):
    with pytest.raises(ValueError, match="seed"):
        LayerADDetector(seed=seed)
