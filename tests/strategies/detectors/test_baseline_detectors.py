"""Tests FLAME, FLTrust and FoolsGold against their published definitions."""

import numpy as np
import pytest

from fed_app.strategies.detectors.foolsgold import compute_learning_rates


def test_flame_clips_to_median_norm_of_all_updates(flower_api):
    strategy = flower_api.create_strategy("Flame", noise=0)
    # Clipping to 2, the median norm of only the accepted updates, would give `result[0]` = 5 / 3.
    result = flower_api.aggregate_points(strategy, [(1, 0), (2, 0), (3, 0), (0, 10), (-20, 0)])
    assert strategy.verdict.excluded == ["4", "5"]
    assert result == pytest.approx([2, 0])


def test_flame_clips_accepted_updates(flower_api):
    result = flower_api.aggregate_points(
        flower_api.create_strategy("Flame", noise=0), [(1, 0), (3, 0), (50, 0), (0, 2), (-9, 0)]
    )
    assert result == pytest.approx([7 / 3, 0])


def test_flame_noise_depends_on_bound_seed_and_round(flower_api):
    points = np.zeros((3, 10_000))
    points[:, 0] = 4, 5, 6

    def sample_noise(seed, round):
        return flower_api.aggregate_points(
            flower_api.create_strategy("Flame", seed=seed), points, round=round
        )[1:]

    assert sample_noise(1, 1).std() == pytest.approx(0.001 * 5, rel=0.05)
    assert (sample_noise(1, 1) == sample_noise(1, 1)).all()
    assert (sample_noise(1, 1) != sample_noise(2, 1)).any() and (
        sample_noise(1, 1) != sample_noise(1, 2)
    ).any()


def test_fltrust_weights_by_cosine_and_rescales_to_anchor(flower_api):
    rounds = []

    def anchor_fn(round, arrays):
        rounds.append(round)
        arrays[0] += np.array([2, 0], "f")  # In-place training must not mutate the global model.
        return arrays

    strategy = flower_api.create_strategy("FLTrust", anchor_fn=anchor_fn)
    result = flower_api.aggregate_points(strategy, [(10, 0), (0.3, 0.4), (-1, 1), (0, 5)], round=3)
    assert result == pytest.approx((np.array([2, 0]) + 0.6 * np.array([1.2, 1.6])) / 1.6)
    assert strategy.verdict.excluded == ["3", "4"]
    assert rounds == [3]


def test_invalid_anchor_raises_value_error(flower_api):
    strategy = flower_api.create_strategy(
        "FLTrust", anchor_fn=lambda _, arrays: [arrays[0] + np.nan]
    )
    with pytest.raises(ValueError, match=r"anchor_fn returned an unusable model.*NaN"):
        flower_api.aggregate_points(strategy, [1, 2, 3])


def test_foolsgold_applies_pardoning_and_logit():
    # Pardoning scales client 2's similarity of 0.7 to the sybils to 0.7 × 0.7 / 0.98 = 0.5.
    similarity = np.zeros((4, 4))
    similarity[0, 1], similarity[:2, 2] = 0.98, 0.7
    assert compute_learning_rates(similarity + similarity.T, 1.0) == pytest.approx([0, 0, 0.5, 1])


def test_foolsgold_history_is_keyed_by_client_id(flower_api, reply_class):
    axes, zero = np.eye(5, dtype="f"), [np.zeros(5, "f")]
    strategy = flower_api.create_strategy("FoolsGold")

    def get_excluded_clients(round, updates):
        return flower_api.run_round(
            strategy, zero, {c: reply_class([u]) for c, u in updates.items()}, round
        ).excluded

    assert get_excluded_clients(1, {7: 9 * axes[0], 1: axes[1], 2: axes[2]}) == []
    assert get_excluded_clients(2, {8: 9 * axes[0], 1: axes[1], 2: axes[2]}) == []
    size = sum(array.nbytes for array in strategy.state_dict().values())
    for round in 3, 4:
        assert get_excluded_clients(round, {8: axes[3], 2: axes[2], 7: axes[4]}) == ["7", "8"]
    assert sum(array.nbytes for array in strategy.state_dict().values()) == size


@pytest.fixture
def run_two_layer_round(flower_api, reply_class):
    """Clients 1 and 2 share their output layer's update, and 3 and 4 their larger hidden one."""

    def run_round(strategy, names=("hidden.weight", "head.weight", "head.bias"), bias_size=2):
        hidden, head = np.eye(12, dtype="f").reshape(-1, 3, 4), np.eye(6, dtype="f")
        replies = {
            client: reply_class([100 * hidden[i], head[j].reshape(2, 3), np.zeros(bias_size, "f")])
            for client, (i, j) in enumerate([(0, 0), (1, 0), (2, 1), (2, 2), (3, 3)], start=1)
        }
        model = [np.zeros_like(array) for array in replies[1].arrays]
        return flower_api.run_round(strategy, model, replies, names=list(names)).excluded

    return run_round


@pytest.mark.parametrize(
    ("output_layer", "expected", "history_size"),
    [(None, ["1", "2"], 6), (False, ["3", "4"], 20), ("hidden.weight", ["3", "4"], 12)],
)
def test_foolsgold_compares_output_layer(
    flower_api, run_two_layer_round, output_layer, expected, history_size
):
    strategy = flower_api.create_strategy("FoolsGold", output_layer=output_layer)
    assert run_two_layer_round(strategy) == expected
    assert strategy.state_dict()["detector.history"].shape == (5, history_size)


def test_foolsgold_compares_whole_model_without_output_layer(flower_api, run_two_layer_round):
    strategy = flower_api.create_strategy("FoolsGold")
    assert run_two_layer_round(strategy, names=["a", "b", "c"], bias_size=7) == ["3", "4"]


def test_foolsgold_rejects_unknown_output_layer(flower_api, run_two_layer_round):
    with pytest.raises(ValueError, match="output_layer='fc' is not the name or index"):
        run_two_layer_round(flower_api.create_strategy("FoolsGold", output_layer="fc"))


def test_foolsgold_continues_loaded_whole_model_history(flower_api, run_two_layer_round):
    original, inferred, explicit = (
        flower_api.create_strategy("FoolsGold", output_layer=option)
        for option in (False, None, "head.weight")
    )
    run_two_layer_round(original)
    for strategy in inferred, explicit:
        strategy.load_state_dict(original.state_dict())
    assert run_two_layer_round(inferred) == ["3", "4"]
    with pytest.raises(ValueError, match="another model size or output_layer"):
        run_two_layer_round(explicit)


def test_foolsgold_without_history_compares_latest_updates(flower_api):
    strategy, axes = flower_api.create_strategy("FoolsGold", use_history=False), np.eye(3)
    flower_api.aggregate_points(strategy, 9 * axes[[0, 0, 1]])
    assert strategy.verdict.excluded == ["1", "2"]
    flower_api.aggregate_points(strategy, axes, round=2)
    assert strategy.verdict.excluded == []
    assert not strategy.state_dict()["detector.history"].size
