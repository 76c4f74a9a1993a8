import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fed_app.strategies.detectors.layer_ad.cut import find_best_cut
from fed_app.strategies.detectors.layer_ad.edge_history import EdgeHistory


def create_graph(seed, client_count, cluster_size=0):
    rng = np.random.default_rng(seed)
    updates = rng.normal(size=(client_count, 400)) + rng.normal(size=400)
    updates[:cluster_size] += 1.5 * rng.normal(size=400)
    return np.corrcoef(updates) - np.eye(client_count)


@given(seed=st.integers(0, 10_000), client_count=st.integers(4, 80))
def test_cut_of_independent_noise_is_not_significant(seed, client_count):
    assert find_best_cut(create_graph(seed, client_count)).significance < 1


@given(seed=st.integers(0, 10_000), client_count=st.integers(10, 80), share=st.floats(0.2, 0.8))
def test_cut_separates_cluster_of_any_size(seed, client_count, share):
    cluster_size = round(share * client_count)
    cut = find_best_cut(create_graph(seed, client_count, cluster_size))
    assert cut.significance > 1
    assert np.array_equal(cut.side == cut.side[0], np.arange(client_count) < cluster_size)


def test_cut_of_zero_graph_has_zero_significance():
    assert find_best_cut(np.zeros((6, 6))).significance == 0


def test_cut_of_three_clients_has_one_side():
    assert find_best_cut(create_graph(0, 3, 2)).side.all()


def test_edge_history_matches_client_ids_after_absence():
    history, pair = EdgeHistory(10), 1 - np.eye(2)
    history.smooth_edges(["a", "b"], 0.8 * pair)
    assert history.smooth_edges(["c", "a"], 0.1 * pair)[0, 1] == 0.1
    assert history.smooth_edges(["b", "a"], 0.2 * pair)[0, 1] == 0.5
