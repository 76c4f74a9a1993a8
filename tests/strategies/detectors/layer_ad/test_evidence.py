"""The decisions that follow from given log-likelihood ratios, for any fitted coefficients."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.strategies import Updates
from fed_app.strategies.detectors import LayerADDetector
from fed_app.strategies.detectors.layer_ad import assessment
from fed_app.strategies.detectors.layer_ad.cut import Cut
from fed_app.strategies.detectors.layer_ad.decision_rule import DecisionRule, load_decision_rule
from fed_app.strategies.detectors.layer_ad.evidence import (
    EvidenceHistory,
    pool_ratios,
    update_evidence,
)
from fed_app.strategies.detectors.layer_ad.side_tests import REVERSES, RefutedSide
from fed_app.strategies.detectors.layer_ad.signals import SIGNAL_CLASSES

DRIFT = load_decision_rule(has_samples=False).get_drift(0.01)
SIGNAL_CODES = "|".join(signal.code for signal in SIGNAL_CLASSES)


@pytest.fixture
def run_detector(monkeypatch):
    """A function that runs a round, given each client's ratio minus the default drift."""

    def detect_excesses(detector, **excesses):
        ratios = DRIFT + np.array(list(excesses.values()), dtype=float)
        monkeypatch.setattr(DecisionRule, "compute_ratios", lambda _, x: np.resize(ratios, len(x)))
        rng = np.random.default_rng(0)
        models = {client: [rng.normal(size=(3, 5))] for client in excesses}
        return detector.detect(Updates.of(models, [np.zeros((3, 5))]))

    return detect_excesses


def test_evidence_step_decays_adds_ratio_and_subtracts_drift():
    evidence = update_evidence(np.array([0.0, 2, 2]), np.array([3.0, 0, -5]), drift=1)
    np.testing.assert_allclose(evidence, [2, 0.7, 0])


def test_evidence_step_ignores_ratio_that_all_clients_share():
    assert update_evidence(np.zeros(3), np.array([9.0, 9, 11]), drift=1).tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("significance", "expected"), [(0, [1, 1, 3, 3]), (20, [3.25, 3.25, 3.75, 3.75])]
)
def test_pooling_raises_side_with_significance_but_not_pair(significance, expected):
    side = np.arange(6) < 4
    cut = Cut(side, significance / Cut(side, 1.0).significance)
    pooled = pool_ratios(np.array([1.0, 1, 3, 3, 1, 2]), cut, drift_gap=2)
    np.testing.assert_allclose(pooled, [*expected, 1, 2])


@given(st.lists(st.floats(-20, 20), min_size=4, max_size=12), st.floats(0, 100))
def test_pooling_neither_lowers_ratio_nor_raises_negative_one(values, separation):
    ratios = np.array(values)
    pooled = pool_ratios(ratios, Cut(np.arange(len(ratios)) < 2, separation), drift_gap=2)
    assert (pooled >= ratios).all()
    assert pooled[ratios <= 0].tolist() == ratios[ratios <= 0].tolist()


def test_history_evicts_least_recently_seen_client():
    history = EvidenceHistory(max_clients=2)
    for client in "abac":
        history.store_evidence([client], np.ones(1), ["cause"])
    assert history.get_evidence("abc").tolist() == [1, 0, 1]


def test_detector_defers_first_suspicious_update_and_excludes_second(run_detector):
    detector = LayerADDetector()
    first, second = (run_detector(detector, a=2, b=-5) for _ in range(2))
    assert first.trust.tolist() == second.trust.tolist() == [0, 1]
    assert (first.revoked.tolist(), second.revoked.tolist()) == ([False] * 2, [True, False])
    np.testing.assert_allclose([first.scores, second.scores], [[4, 0], [7.4, 0]])
    deferral = rf"update_deferred \(signal=({SIGNAL_CODES}), score=4\.0, threshold=1\)"
    assert re.fullmatch(deferral, first.reasons[0])
    assert re.fullmatch(rf"({SIGNAL_CODES}) \(score=7\.4, threshold=1\)", second.reasons[0])
    assert first.reasons[1] == second.reasons[1] == ""


def test_detector_accumulates_evidence_below_threshold(run_detector):
    detector = LayerADDetector()
    assert [run_detector(detector, a=0.2, b=-5).trust[0] for _ in range(3)] == [1, 1, 0]


@pytest.mark.parametrize(("attack_round_count", "expected"), [(1, 3), (3, 6), (30, 11)])
def test_detector_readmits_client_later_after_longer_attack(
    run_detector, attack_round_count, expected
):
    detector = LayerADDetector()
    for _ in range(attack_round_count):
        run_detector(detector, a=6, b=-5)
    trust = [run_detector(detector, a=-1, b=-5).trust[0] for _ in range(expected + 1)]
    assert trust == [0] * expected + [1]


def test_detector_keeps_evidence_of_absent_client(run_detector):
    detector = LayerADDetector()
    run_detector(detector, a=2, b=-5)
    for _ in range(5):
        run_detector(detector, b=-5, c=-5)
    np.testing.assert_allclose(run_detector(detector, b=-5, a=0).scores, [0, 3.4])


def test_detector_never_omits_trusted_client(run_detector):
    detector = LayerADDetector(trusted_clients=["a"])
    assert run_detector(detector, a=9, b=9, c=-5).trust.tolist() == [1, 0, 1]


@pytest.mark.parametrize(("excess", "expected"), [(-5, [0, 1]), (5, [1, 0])])
def test_side_test_is_void_if_other_side_is_omitted(run_detector, monkeypatch, excess, expected):
    refuted = RefutedSide(np.array([True, False]), REVERSES)
    monkeypatch.setattr(assessment, "find_refuted_side", lambda *_: refuted)
    assert run_detector(LayerADDetector(), a=-5, b=excess).trust.tolist() == expected


def test_detector_omits_more_clients_than_max_clients(run_detector):
    detection = run_detector(LayerADDetector(max_clients=1), a=9, b=9, c=-5)
    assert list(map(bool, detection.reasons)) == [True, True, False]


def test_higher_false_positive_rate_omits_weaker_evidence(run_detector):
    detectors = [LayerADDetector(false_positive_rate=rate) for rate in (0.001, 0.01, 0.1)]
    trust = [run_detector(detector, a=0.6, b=0.3, c=-5).trust.tolist() for detector in detectors]
    assert trust == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize("has_samples", [False, True])
def test_drift_does_not_increase_with_false_positive_rate(has_samples):
    rule, rates = load_decision_rule(has_samples=has_samples), np.geomspace(0.001, 0.1, 30)
    drifts = [rule.get_drift(rate) for rate in rates]
    assert drifts == sorted(drifts, reverse=True)


@pytest.mark.parametrize("rate", [0, -0.01, 0.0009, 0.11, 1, np.nan])
def test_detector_rejects_false_positive_rate_out_of_range(rate):
    with pytest.raises(ValueError, match=r"false_positive_rate must be from 0\.001 to 0\.1"):
        LayerADDetector(false_positive_rate=rate)


def test_detector_rejects_string_as_trusted_clients():
    with pytest.raises(TypeError, match="not one string"):
        LayerADDetector(trusted_clients="12")
