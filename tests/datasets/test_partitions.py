import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.datasets.partitions import hold_out_samples, partition_samples
from fed_app.errors import FedwardError

LABELS = np.arange(3000) % 10


@given(
    clients=st.sampled_from([1, 2, 7, 50, 1000, 3000]),
    scheme=st.sampled_from(["iid", "dirichlet"]),
    alpha=st.sampled_from([1e-6, 0.01, 0.9, 100.0]),
    seed=st.integers(0, 99),
    size_ratio=st.sampled_from([1.0, 1.0, 10.0, 1e6]),
)
def test_partition_samples_gives_disjoint_nonempty_covering_shards(
    clients, scheme, alpha, seed, size_ratio
):
    shards = partition_samples(LABELS, clients, scheme, alpha, seed, size_ratio)
    assert len(shards) == clients and min(map(len, shards)) >= 1
    assert np.array_equal(np.sort(np.concatenate(shards)), np.arange(len(LABELS)))


@pytest.mark.parametrize(("scheme", "tolerance"), [("iid", 1), ("dirichlet", 10)])
@given(client_count=st.integers(2, 20), size_ratio=st.floats(1, 100), seed=st.integers(0, 99))
def test_partition_samples_gives_geometric_sizes(scheme, tolerance, client_count, size_ratio, seed):
    # With a large alpha, only the rounding of each of the 10 classes changes a shard's size.
    shards = partition_samples(LABELS, client_count, scheme, 1e9, seed, size_ratio)
    weights = size_ratio ** np.linspace(0, 1, client_count)
    expected_sizes = len(LABELS) * weights / weights.sum()
    assert list(map(len, shards)) == pytest.approx(expected_sizes, abs=tolerance)


@pytest.mark.parametrize("scheme", ["iid", "dirichlet"])
def test_partition_samples_is_determined_by_seed(scheme):
    first, repeated, other = (
        partition_samples(LABELS, 5, scheme, 0.9, seed)[0] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


@pytest.mark.parametrize("alpha", [0.1, 0.9, 10])
def test_partition_samples_matches_dirichlet_variance(alpha):
    labels = np.arange(100_000) % 100
    shares = [
        np.bincount(labels[s], minlength=100)
        for s in partition_samples(labels, 10, "dirichlet", alpha, 0)
    ]
    assert np.var(np.array(shares) / 1000) == pytest.approx(0.09 / (10 * alpha + 1), rel=0.15)


@pytest.mark.parametrize(
    ("clients", "scheme", "alpha", "cause"),
    [(3001, "iid", 1, "3,001 clients"), (5, "even", 1, "even"), (5, "dirichlet", 0, "alpha")],
)
def test_partition_samples_rejects_invalid_arguments(clients, scheme, alpha, cause):
    with pytest.raises(FedwardError, match=cause):
        partition_samples(LABELS, clients, scheme, alpha, 0)


def test_hold_out_samples_balances_classes_and_takes_half_of_rare_class():
    labels = np.repeat([0, 1, 2], [500, 100, 6])
    held_indices, remaining_indices = hold_out_samples(labels, 63, seed=0)
    assert np.bincount(labels[held_indices]).tolist() == [30, 30, 3]
    assert sorted([*held_indices, *remaining_indices]) == list(range(606))
    assert len(hold_out_samples(labels, 0, seed=0)[0]) == 0
    with pytest.raises(FedwardError, match="anchor-samples"):
        hold_out_samples(labels, 606, seed=0)
