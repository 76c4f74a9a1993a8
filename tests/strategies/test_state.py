"""The state protocol of detectors and rules, and the migration of format 1 states."""

from pathlib import Path

import numpy as np
import pytest

from fed_app.strategies import CohortRule, Defense, Detection, Detector, Probe
from fed_app.strategies.rules import MeanRule
from fed_app.strategies.state import extract_prefix


class FirstSeenDetector(Detector):
    """A detector whose `state_dict` is empty before its first round."""

    def __init__(self):
        self.rounds = {}

    def detect(self, updates):
        self.rounds = dict.fromkeys(updates.clients, np.array(updates.round)) | self.rounds
        return Detection(np.ones(len(updates)))

    def state_dict(self):
        return dict(self.rounds)

    def load_state_dict(self, state):
        self.rounds = dict(state)


class CountingRule(MeanRule):
    """A rule whose state key "1" is also a state key of `FirstSeenDetector`."""

    call_count = 0

    def combine(self, updates):
        self.call_count += 1
        return super().combine(updates)

    def state_dict(self):
        return {"1": np.array(self.call_count)}

    def load_state_dict(self, state):
        self.call_count = int(state["1"])


@pytest.mark.parametrize("has_cohorts", [False, True])
@pytest.mark.parametrize("round_count", [0, 2])
def test_custom_detector_and_rule_states_are_restored(
    flower_api, tmp_path, round_count, has_cohorts
):
    def create_strategy(rule):
        probe = Probe(np.zeros((2, 1)), np.arange(2), lambda _: lambda batch: (batch, np.copy))
        rule = CohortRule(rule, probe, lambda _: False) if has_cohorts else rule
        return flower_api.fedward.DefendedFedAvg(Defense(FirstSeenDetector(), rule))

    rule = CountingRule()
    original, restored = create_strategy(CountingRule()), create_strategy(rule)
    for index in range(round_count):
        flower_api.run_round(original, *flower_api.create_federation(3), index + 1)
    np.savez(tmp_path / "state.npz", **original.state_dict())
    with np.load(tmp_path / "state.npz") as state:
        restored.load_state_dict(state)
    assert rule.call_count == round_count
    assert restored.defense.detector.rounds == dict.fromkeys("123" if round_count else "", 1)


def test_other_state_version_is_rejected_before_any_component_loads(classic_api):
    original, restored = (
        classic_api.fedward.DefendedFedAvg(Defense(FirstSeenDetector(), CountingRule()))
        for _ in range(2)
    )
    classic_api.run_round(original, *classic_api.create_federation())
    restored.defense.rule.state_version = 2
    with pytest.raises(ValueError, match="CountingRule has state_version=1, expected 2"):
        restored.load_state_dict(original.state_dict())
    assert not restored.defense.detector.rounds


def test_state_of_unexpected_component_is_rejected(classic_api):
    with pytest.raises(ValueError, match="unexpected components: rule"):
        classic_api.create_strategy("Mean").load_state_dict(
            classic_api.create_strategy("Flame").state_dict()
        )


def test_format_1_state_of_custom_detector_is_migrated(classic_api):
    strategy = classic_api.fedward.DefendedFedAvg(Defense(FirstSeenDetector(), CountingRule()))
    strategy.load_state_dict({"roles": np.zeros(3, np.int8), "defense.7": np.array(4)})
    assert strategy.defense.detector.rounds == {"7": 4}


def run_attacked_round(flower_api, strategy, server_round):
    """Run a 12-client round. Clients 1-3 collude in rounds 1-2, and clients 4-6 in round 3."""
    model, replies = flower_api.create_federation(12, seed=server_round)
    random = np.random.default_rng(7)
    offsets = [random.normal(0, 0.05, array.shape).astype("f") for array in model]
    for client in (4, 5, 6) if server_round == 3 else (1, 2, 3) if server_round < 3 else ():
        replies[client].arrays = list(map(np.add, replies[client].arrays, offsets))
    return flower_api.run_round(strategy, model, replies, server_round)


def test_format_1_state_resumes_with_same_result(flower_api, strategy_name):
    """format-1.npz has each strategy's state after round 2 and its models of rounds 3 and 4."""
    with np.load(Path(__file__).with_name("format-1.npz")) as archive:
        saved = extract_prefix(archive, strategy_name)
    strategy = flower_api.create_strategy(strategy_name)
    strategy.load_state_dict(extract_prefix(saved, "state"))
    for server_round in 3, 4:
        result = run_attacked_round(flower_api, strategy, server_round)
        if strategy_name in ("LayerAD", "Guarded"):
            # Another detector version computed the saved results. Its exclusions still apply.
            assert result.excluded == ["1", "2", "3"]
            assert strategy.verdict.clients[0].reason.startswith("earlier_exclusion (score=")
            continue
        assert result.excluded == saved[f"excluded.{server_round}"].tolist()
        actual = np.concatenate([array.ravel() for array in result.model])
        # `atol` allows for rounding differences between BLAS kernels and between FedAvg versions.
        np.testing.assert_allclose(actual, saved[f"model.{server_round}"], rtol=0, atol=1e-7)
