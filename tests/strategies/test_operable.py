"""Monitor mode, blocked clients and `explain_client`, under both Flower APIs."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr import app, common

from fed_app.strategies import Defense, Detection, Detector, explanation


class FirstClientDetector(Detector):
    def detect(self, updates):
        return Detection.excluding([client == "1" for client in updates.clients], "first")


class BroadcastDetector(FirstClientDetector):
    def prepare_model(self, layout, server_round):
        return list(layout.arrays)


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        "fed_app.strategies.operable.log", lambda _, text, *values: messages.append(text % values)
    )
    return messages


def create_attacked_federation(flower_api, seed=0):
    """Return a federation with a boosted update, a false example count and an invalid reply."""
    model, replies = flower_api.create_federation(seed=seed)
    replies[1].arrays = [50 * array for array in replies[1].arrays]
    replies[2].count, replies[3].count = 10**6, 17
    replies[4].arrays[0] = np.full_like(model[0], np.nan)
    return model, replies


def list_recipients(flower_api, strategy, model):
    """Return the recipients of the training and of the evaluation instructions, of nodes 1 to 4."""
    if hasattr(flower_api, "configure_round"):
        flower_api.configure_round(strategy, model, 4)
        grid = SimpleNamespace(get_node_ids=lambda: [1, 2, 3, 4])
        arguments = 1, app.ArrayRecord(model), app.ConfigRecord(), grid
        rounds = strategy.configure_train(*arguments), strategy.configure_evaluate(*arguments)
        return [sorted(message.metadata.dst_node_id for message in each) for each in rounds]
    proxies = [SimpleNamespace(cid=str(node)) for node in range(1, 5)]
    manager = SimpleNamespace(num_available=lambda: 4, sample=lambda **_: proxies)
    arguments = 1, common.ndarrays_to_parameters(model), manager
    rounds = strategy.configure_fit(*arguments), strategy.configure_evaluate(*arguments)
    return [[int(proxy.cid) for proxy, _ in each] for each in rounds]


def test_monitor_mode_equals_mean_bit_for_bit(flower_api, strategy_name, model_serializer):
    strategy = flower_api.create_strategy(strategy_name, mode="monitor")
    reference = flower_api.create_strategy("Mean")
    if strategy_name == "Guarded":
        detector = FirstClientDetector()
        detector.detect = lambda updates: Detection(np.ones(len(updates)))
        reference = flower_api.create_strategy("Guarded", detector=detector, max_norm_ratio=np.inf)
    for server_round in 1, 2, 3:
        model, replies = create_attacked_federation(flower_api, server_round)
        actual, expected = (
            flower_api.run_round(each, model, replies, server_round)
            for each in (strategy, reference)
        )
        assert model_serializer(actual.model) == model_serializer(expected.model)
        assert actual.excluded == ["4"]


def test_monitor_mode_records_decisions_of_enforce_mode(flower_api, strategy_name):
    model, replies = create_attacked_federation(flower_api)
    options = {"seed": 0} if strategy_name == "Guarded" else {}
    monitoring = flower_api.create_strategy(strategy_name, mode="monitor", **options)
    enforcing = flower_api.create_strategy(strategy_name, **options)
    for strategy in monitoring, enforcing:
        flower_api.run_round(strategy, model, replies)
    assert monitoring.verdict.would_exclude == [c for c in enforcing.verdict.excluded if c != "4"]
    assert enforcing.verdict.would_exclude == []
    for monitored, enforced in zip(
        monitoring.verdict.clients, enforcing.verdict.clients, strict=True
    ):
        assert (monitored.if_enforced or monitored).weight == enforced.weight


def test_set_mode_applies_from_next_round(flower_api):
    strategy = flower_api.fedward.DefendedFedAvg(Defense(FirstClientDetector()), mode="monitor")
    model, replies = flower_api.create_federation()
    result = flower_api.run_round(strategy, model, replies)
    assert result.metrics["would_exclude"] in ("1", [1])
    assert str(strategy.verdict) == (
        "round 1: excluded 0 of 10; monitor mode: would exclude 1; 1 (first)"
    )
    strategy.set_mode("enforce")
    result = flower_api.run_round(strategy, model, replies, 2)
    assert (result.excluded, "would_exclude" in result.metrics) == (["1"], False)
    history = strategy.explain_client(1).history
    assert [(r.would_exclude, r.excluded) for r in history.values()] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("mode", ["enforce", "monitor"])
def test_blocked_reply_has_no_effect(flower_api, strategy_name, model_serializer, mode):
    options = {"mode": mode} | ({"seed": 0} if strategy_name == "Guarded" else {})
    strategy = flower_api.create_strategy(strategy_name, **options)
    reference = flower_api.create_strategy(strategy_name, **options)
    model, replies = create_attacked_federation(flower_api)
    # The drivers sample placeholder ids, so the reply arrives although the client is blocked.
    strategy._withhold_instructions = lambda instructions, _: list(instructions)
    strategy.block_client(1)
    actual = flower_api.run_round(strategy, model, replies)
    del replies[1]
    expected = flower_api.run_round(reference, model, replies)
    assert model_serializer(actual.model) == model_serializer(expected.model)
    assert strategy.verdict.exclusions["blocked"] == ["1"]


@pytest.mark.parametrize("name", ["Mean", "Guarded"])
def test_blocked_client_gets_no_instruction(flower_api, name):
    strategy = flower_api.create_strategy(name, blocked_clients=[2, "3"])
    model, _ = flower_api.create_federation()
    assert list_recipients(flower_api, strategy, model) == [[1, 4]] * 2
    strategy.unblock_client("2")
    assert list_recipients(flower_api, strategy, model) == [[1, 2, 4]] * 2


def test_privacy_noise_is_calibrated_without_blocked_clients(flower_api):
    counts = []
    inner = flower_api.flower.FedAvg()
    inner.noise_multiplier, inner.num_sampled_clients = 1.0, 4
    inner.aggregate_fit = inner.aggregate_train = lambda *_: (
        counts.append(inner.num_sampled_clients) or (None, {})
    )
    strategy = flower_api.fedward.Guarded(inner, mode="monitor")
    model, replies = flower_api.create_federation(3)
    strategy.block_client(4)
    list_recipients(flower_api, strategy, model)
    strategy.configure_fit = strategy.configure_train = lambda *_: []
    flower_api.run_round(strategy, model, replies)
    assert counts == [3]


def test_unseen_id_is_warned_of_once(flower_api, warnings):
    strategy = flower_api.create_strategy("LayerAD", trusted_clients=[1, 77])
    model, replies = flower_api.create_federation()
    flower_api.run_round(strategy, model, replies)
    strategy.trust_client(2)
    strategy.trust_client("x")
    for server_round in 2, 3:
        flower_api.run_round(strategy, model, replies, server_round)
    assert [message.rpartition(": ")[2] for message in warnings] == ["['77']", "['x']"]


@pytest.mark.parametrize("name", ["LayerAD", "Guarded"])
def test_invalid_controls_raise(flower_api, name):
    with pytest.raises(ValueError, match="'1' cannot be both trusted and blocked"):
        flower_api.create_strategy(name, trusted_clients=[1], blocked_clients=["1"])
    with pytest.raises(TypeError, match="not one string"):
        flower_api.create_strategy(name, blocked_clients="17")
    with pytest.raises(ValueError, match="not 'watch'"):
        flower_api.create_strategy(name, mode="watch")
    strategy = flower_api.create_strategy(name, blocked_clients=[1])
    with pytest.raises(ValueError, match="both trusted and blocked"):
        strategy.trust_client(1)
    with pytest.raises(ValueError, match="'2' is not blocked"):
        strategy.unblock_client(2)
    with pytest.raises(ValueError, match="'2' is not trusted"):
        strategy.untrust_client(2)
    with pytest.raises(ValueError, match="'2' has no verdict"):
        strategy.explain_client(2)


def test_unsupported_controls_raise(flower_api):
    with pytest.raises(TypeError, match="Median has no trusted clients"):
        flower_api.create_strategy("Median").trust_client(1)
    with pytest.raises(ValueError, match="BroadcastDetector changes the global model"):
        flower_api.fedward.DefendedFedAvg(Defense(BroadcastDetector()), mode="monitor")


def test_explain_client_keeps_latest_rounds(flower_api, monkeypatch):
    monkeypatch.setattr(explanation, "MAX_STORED_VERDICTS", 25)
    strategy = flower_api.create_strategy("MstAD")
    model, replies = flower_api.create_federation()
    for server_round in 1, 2, 3:
        flower_api.run_round(strategy, model, replies, server_round)
    history = strategy.explain_client(1).history
    assert list(history) == [2, 3]
    correlations = strategy.verdict.correlation.matrix[0, 1:]
    assert list(history[3].peers) == [str(index + 2) for index in np.argsort(-correlations)[:3]]
