"""Tests each rule against expected results, its definition and Flower's implementation."""

import numpy as np
import pytest
from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import trim_mean

seeds = st.integers(0, 10_000)


def test_krum_scores_use_n_minus_f_minus_2_neighbors(flower_api):
    strategy = flower_api.create_strategy("Krum", num_malicious_clients=1)
    assert flower_api.aggregate_points(strategy, [0, 1, 3, 7, 9]) == 1
    assert [record.score for record in strategy.verdict.clients] == [10, 5, 13, 20, 40]
    assert strategy.verdict.excluded == ["1", "3", "4", "5"]


def test_multi_krum_keeps_n_minus_f_by_default(flower_api):
    points = [0, 1, 3, 7, 9]
    assert (
        flower_api.aggregate_points(
            flower_api.create_strategy("MultiKrum", num_malicious_clients=1), points
        )
        == 2.75
    )
    assert (
        flower_api.aggregate_points(
            flower_api.create_strategy("MultiKrum", num_clients_to_keep=2), points
        )
        == 0.5
    )


def test_bulyan_selects_updates_iteratively(flower_api):
    # Krum selects the updates 19, 37, 8, 46, 3 (tied with 4) and 33 (tied with 51), whose median is
    # 26.
    strategy = flower_api.create_strategy("Bulyan", num_malicious_clients=1)
    assert (
        flower_api.aggregate_points(strategy, [3, 4, 8, 19, 33, 37, 46, 51])
        == (8 + 19 + 33 + 37) / 4
    )
    assert strategy.verdict.excluded == ["2", "8"]


@given(seed=seeds, attackers=st.integers(0, 3), spare=st.integers(1, 5))
def test_bulyan_matches_flower_classic(flower_api, seed, attackers, spare):
    points = np.random.default_rng(seed).normal(size=(4 * attackers + 2 + 2 * spare - 1, 9))
    points = points.astype("f")
    [expected] = aggregate_bulyan([([p], 1) for p in points], attackers, aggregate_krum, to_keep=0)
    result = flower_api.aggregate_points(
        flower_api.create_strategy("Bulyan", num_malicious_clients=attackers), points
    )
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fedward_name", "flower_name"),
    [
        ("Mean", "FedAvg"),
        ("Median", "FedMedian"),
        ("TrimmedMean", "FedTrimmedAvg"),
        ("Krum", "Krum"),
    ],
)
@pytest.mark.parametrize("count", [9, 10])
def test_rules_match_flower(flower_api, fedward_name, flower_name, count):
    model, replies = flower_api.create_federation(count)
    for client, reply in replies.items():
        reply.count = 7 * client
    options = {flower_api.malicious_option: 2} if fedward_name == "Krum" else {}
    expected = flower_api.run_round(
        getattr(flower_api.flower, flower_name)(**options), model, replies
    ).model
    result = flower_api.run_round(
        flower_api.create_strategy(fedward_name, **options), model, replies
    ).model
    for new, old in zip(result, expected, strict=True):
        np.testing.assert_allclose(new, old, atol=1e-7)


def test_multi_krum_matches_flower_and_accepts_its_option_names(message_api):
    model, replies = message_api.create_federation()
    options = {"num_malicious_nodes": 2, "num_nodes_to_select": 5}
    expected = message_api.run_round(message_api.flower.MultiKrum(**options), model, replies).model
    result = message_api.run_round(
        message_api.create_strategy("MultiKrum", **options), model, replies
    ).model
    np.testing.assert_allclose(result[0], expected[0], atol=1e-7)


@pytest.mark.parametrize(("strategy", "clients"), [("Krum", 6), ("Bulyan", 10)])
def test_excessive_num_malicious_clients_raises(flower_api, strategy, clients):
    with pytest.raises(ValueError, match=f"requires {clients + 1} clients per round"):
        flower_api.run_round(
            flower_api.create_strategy(strategy, num_malicious_clients=2),
            *flower_api.create_federation(clients),
        )


def test_rejected_reply_lowers_f_and_missing_reply_keeps_model(flower_api):
    strategy = flower_api.create_strategy("Bulyan", num_malicious_clients=1)
    assert flower_api.aggregate_points(strategy, [1, 2, 3, 4, 5, 6, np.nan]) == pytest.approx(3.5)
    assert flower_api.aggregate_points(strategy, [1, 2, 3, 4, 5, 6], round=2) == 0
    assert "requires 7 clients" in strategy.verdict.note


@pytest.mark.parametrize(
    ("strategy", "option", "value"),
    [
        ("TrimmedMean", "beta", 0.5),
        ("Krum", "num_malicious_clients", -1),
        ("Bulyan", "num_malicious_clients", 0.2),
        ("MultiKrum", "num_clients_to_keep", 0),
        ("NormClip", "max_norm", 0),
        ("Flame", "noise", -1),
        ("FoolsGold", "confidence", 0),
        ("LayerAD", "max_norm_ratio", 0.5),
        ("Mean", "max_examples", 0),
    ],
)
def test_invalid_option_raises_error_naming_option(flower_api, strategy, option, value):
    with pytest.raises(ValueError, match=option):
        flower_api.create_strategy(strategy, **{option: value})


def test_trimmed_mean_removes_extremes(flower_api):
    assert (
        flower_api.aggregate_points(
            flower_api.create_strategy("TrimmedMean", beta=0.25), [0.5, 1, 2, 100]
        )
        == 1.5
    )


def test_sorting_rules_match_reference_across_blocks(classic_api):
    points = np.random.default_rng(0).normal(size=(130, 9001)).astype("f")
    median = classic_api.aggregate_points(classic_api.create_strategy("Median"), points)
    np.testing.assert_array_equal(median, np.median(points, axis=0))
    trimmed = classic_api.aggregate_points(classic_api.create_strategy("TrimmedMean"), points)
    np.testing.assert_allclose(trimmed, trim_mean(points, 0.2), atol=1e-6)


def test_geometric_median_can_equal_data_point(flower_api):
    result = flower_api.aggregate_points(
        flower_api.create_strategy("GeoMed"), [(1, 2, 3), (4, 5, 6), (7, 8, 9)]
    )
    assert result.tolist() == [4, 5, 6]


@given(seed=seeds, count=st.integers(3, 12), size=st.integers(1, 5), copies=st.integers(0, 2))
def test_geometric_median_converges(classic_api, seed, count, size, copies):
    points = np.random.default_rng(seed).normal(size=(count, size)).astype("f")
    points[:copies] = points[-1]
    result = classic_api.aggregate_points(classic_api.create_strategy("GeoMed"), points).astype(
        float
    )

    def compute_cost(center):
        return np.linalg.norm(points - center, axis=1).sum()

    assert (
        compute_cost(result)
        <= minimize(compute_cost, points.mean(axis=0), method="Powell").fun + 1e-4
    )


def test_norm_clip_applies_fixed_or_median_bound(flower_api):
    points = [(3, 4), (0, 1), (0, 2)]
    fixed = flower_api.aggregate_points(
        flower_api.create_strategy("NormClip", max_norm=1), points, [2, 1, 1]
    )
    assert fixed == pytest.approx([0.3, 0.9])
    assert flower_api.aggregate_points(
        flower_api.create_strategy("NormClip"), points
    ) == pytest.approx([0.4, 4.6 / 3])


@pytest.mark.parametrize("strategy", ["LayerAD", "Guarded"])
def test_norm_bound_clips_boosted_update_but_not_large_shard(flower_api, strategy):
    model, replies = flower_api.create_federation()
    for (client, reply), count in zip(replies.items(), [10] * 6 + [3, 30, 80, 10], strict=True):
        # Honest update norms are proportional to `count`.
        boost = 1000 if client == 10 else count / 10
        reply.arrays = [a + boost * (new - a) for a, new in zip(model, reply.arrays, strict=True)]
        reply.count = count
    strategy = flower_api.create_strategy(strategy)
    assert np.abs(flower_api.run_round(strategy, model, replies).model[0] - model[0]).max() < 0.3
    limited = [r.client for r in strategy.verdict.clients if r.excluded or "clipped" in r.reason]
    assert limited == ["10"]
