"""An operator monitors, enforces and overrules LayerAD in a federation with a backdoor."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.strategies import Defense, LayerAD
from fed_app.strategies.detectors.layer_ad.config import CONFIG
from fed_app.strategies.detectors.layer_ad.evidence import count_rounds_to_return, update_evidence
from fed_app.strategies.detectors.layer_ad.signals import SIGNAL_CLASSES

ATTACKERS = ["0", "1", "2"]


@pytest.fixture
def monitored(federation_class):
    """A federation and its strategy after 3 clean rounds and 5 attacked rounds in monitor mode."""
    federation = federation_class()
    federation.run_rounds(Defense(), 3)
    strategy = LayerAD(probe=federation.probe, seed=0, mode="monitor")
    return federation, strategy, federation.run_rounds(strategy.defense, 5, "backdoor", 3)


def test_monitor_mode_finds_backdoor_and_leaves_it(monitored, federation_class, model_serializer):
    federation, _, verdicts = monitored
    reference = federation_class()
    reference.run_rounds(Defense(), 3)
    reference.run_rounds(Defense(), 5, "backdoor", 3)
    assert model_serializer(federation.model) == model_serializer(reference.model)
    assert (verdicts[-1].excluded, verdicts[-1].would_exclude) == ([], ATTACKERS)
    assert "backdoor_found (target_class=2" in verdicts[-1].note
    assert verdicts[-1].triggers[0].target == 2


def test_main_signal_has_highest_contribution(monitored):
    record = monitored[2][-1].clients[0]
    assert record.signals.keys() <= {signal.code for signal in SIGNAL_CLASSES}
    assert max(record.signals, key=record.signals.get) in record.if_enforced.reason
    assert set(list(record.peers)[:2]) == {"1", "2"}


def test_enforce_mode_removes_contributions_of_monitored_rounds(monitored):
    federation, strategy, _ = monitored
    attack_success = federation.measure_attack_success()
    strategy.defense.repair = False
    strategy.set_mode("enforce")
    (verdict,) = federation.run_rounds(strategy.defense, 1, "backdoor", 3)
    assert verdict.excluded == ATTACKERS
    assert "contributions_rolled_back" in verdict.clients[0].reason
    assert federation.measure_attack_success() < 0.1 < 0.5 < attack_success


@pytest.mark.parametrize("is_restored", [False, True])
def test_trust_deletes_evidence(monitored, is_restored):
    federation, strategy, _ = monitored
    if is_restored:
        state = strategy.state_dict()
        strategy = LayerAD(probe=federation.probe, trusted_clients=[0])
        strategy.load_state_dict(state)
    else:
        strategy.trust_client(0)
    strategy.untrust_client(0)
    suspects = strategy.state_dict()["detector.suspects"].tolist()
    assert [client for client in ATTACKERS if client in suspects] == ["1", "2"]


@given(st.floats(0, 1e4))
def test_client_returns_after_predicted_round_count(score):
    evidence, round_count = np.array([score * CONFIG.evidence_threshold]), 0
    while evidence[0] >= CONFIG.evidence_threshold:
        evidence, round_count = update_evidence(evidence, np.zeros(1), 0.0), round_count + 1
    assert count_rounds_to_return(np.array([score])).tolist() == [round_count]
