"""Tests MST-AD and Density-AD against expected results and their published pseudocode."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.strategies.detectors.density_ad import split_by_density
from fed_app.strategies.detectors.mst_ad import cut_tree


def create_two_cluster_graph(attackers, count, tight=0.9, loose=0.5, across=0.1):
    marked = np.isin(np.arange(count), attackers)
    graph = np.where(np.equal.outer(marked, marked), np.where(marked, tight, loose), across)
    return graph * (1 - np.eye(count))


def get_excluded_rows(detection):
    return set(np.flatnonzero(detection.trust == 0))


def create_random_graph(seed, count):
    upper = np.triu(np.random.default_rng(seed).uniform(-1, 1, (count, count)), 1)
    return upper + upper.T


def select_correlated_nodes(first, second):
    """Return the nodes of a single-node graph, or of the graph with the higher median weight."""
    if min(len(first), len(second)) == 1:
        return set(min(first, second, key=len))
    return set(max(first, second, key=lambda g: np.median([w for *_, w in g.edges(data="weight")])))


@pytest.mark.parametrize("attackers", [{0, 3}, {1, 2, 5}, {0, 1, 2, 4, 6}])
def test_mst_ad_excludes_more_correlated_subtree(attackers):
    assert get_excluded_rows(cut_tree(create_two_cluster_graph(list(attackers), 7))) == attackers


@pytest.mark.parametrize("attackers", [{5, 6}, {0, 1, 2}, {0, 1, 2, 4, 6}])
def test_density_ad_excludes_more_correlated_cluster(attackers):
    assert (
        get_excluded_rows(split_by_density(create_two_cluster_graph(list(attackers), 7)))
        == attackers
    )


@pytest.mark.parametrize("algorithm", [cut_tree, split_by_density])
def test_singleton_cluster_is_excluded(algorithm):
    assert get_excluded_rows(algorithm(create_two_cluster_graph([2], 5))) == {2}


def test_density_ad_excludes_no_client_in_uniform_graph():
    assert not get_excluded_rows(split_by_density(create_two_cluster_graph([], 6, loose=0.3)))


@given(seed=st.integers(0, 10_000), count=st.integers(3, 14))
def test_mst_ad_matches_algorithm_2(seed, count):
    graph = create_random_graph(seed, count)
    tree = nx.maximum_spanning_tree(nx.from_numpy_array(graph))
    tree.remove_edge(*min(tree.edges, key=lambda edge: graph[edge]))
    sides = [tree.subgraph(nodes) for nodes in nx.connected_components(tree)]
    assert get_excluded_rows(cut_tree(graph)) == select_correlated_nodes(*sides)


@given(seed=st.integers(0, 10_000), count=st.integers(3, 14))
def test_density_ad_matches_algorithm_3(seed, count):
    graph = create_random_graph(seed, count)
    whole, dense = nx.from_numpy_array(graph), set(range(count))

    def compute_density(nodes):
        return np.mean([w for *_, w in whole.subgraph(nodes).edges(data="weight")])

    for node in reversed(range(count)):
        if len(dense) > 2 and compute_density(dense - {node}) > compute_density(dense):
            dense.remove(node)
    sides = whole.subgraph(set(whole) - dense), whole.subgraph(dense)
    assert get_excluded_rows(split_by_density(graph)) == select_correlated_nodes(*sides)


@given(seed=st.integers(0, 10_000), count=st.integers(6, 20))
def test_author_mst_ad_excludes_subtree_with_higher_mean_degree(seed, count):
    # Two planted clusters prevent the single-client cut that most random graphs have.
    marked = np.random.default_rng(seed).permutation(count)[: count // 2]
    graph = create_two_cluster_graph(marked, count, 0.5, 0.5, 0.0)
    graph += 0.2 * create_random_graph(seed, count)
    whole = nx.from_numpy_array(graph)
    tree, degrees = nx.maximum_spanning_tree(whole), whole.degree(weight="weight")
    tree.remove_edge(*min(tree.edges, key=lambda edge: graph[edge]))
    expected = max(
        nx.connected_components(tree),
        key=lambda nodes: np.mean([degrees[min(edge)] for edge in tree.subgraph(nodes).edges]),
    )
    assert get_excluded_rows(cut_tree(graph, "author")) == expected


def test_author_mst_ad_excludes_larger_subtree_where_paper_excludes_tighter_one():
    graph = create_two_cluster_graph([0, 3], 7)
    assert get_excluded_rows(cut_tree(graph, "author")) == {1, 2, 4, 5, 6}


@given(seed=st.integers(0, 10_000), count=st.integers(3, 14), offset=st.sampled_from([-0.5, 0]))
def test_author_density_ad_uses_mean_degree_in_ascending_order(seed, count, offset):
    graph = create_random_graph(seed, count) / 2 + offset * (1 - np.eye(count))
    whole, dense = nx.from_numpy_array(graph), set(range(count))

    def compute_mean_degree(nodes):
        return 2 * whole.subgraph(nodes).size("weight") / len(nodes)

    for node in range(count - 1):
        if compute_mean_degree(dense - {node}) > compute_mean_degree(dense):
            dense.remove(node)
    removed = set(whole) - dense
    if min(len(removed), len(dense)) < 2:
        expected = min(removed, dense, key=len)
    else:
        median = np.median([w for *_, w in whole.subgraph(dense).edges(data="weight")])
        expected = removed if compute_mean_degree(removed) > median else dense
    assert get_excluded_rows(split_by_density(graph, "author")) == expected


@pytest.mark.parametrize("name", ["MstAD", "DensityAD"])
def test_author_variant_uses_cosines_and_unweighted_mean(flower_api, name):
    points = np.array([(0, 0, 0, -1), (3, 2, 2, 0), (2, 3, 2, 0), (2, 2, 3, 0)])
    strategy = flower_api.create_strategy(name, variant="author")
    result = flower_api.aggregate_points(strategy, points, counts=[10, 10, 20, 30])
    assert strategy.verdict.excluded == ["1"]
    assert strategy.verdict.correlation.matrix[1] == pytest.approx([0, 0, 16 / 17, 16 / 17])
    assert result == pytest.approx(points[1:].mean(axis=0))


@pytest.mark.parametrize("name", ["MstAD", "DensityAD"])
def test_unknown_variant_raises_value_error(flower_api, name):
    with pytest.raises(ValueError, match="variant must be 'paper' or 'author', not 'code'"):
        flower_api.create_strategy(name, variant="code")


@pytest.mark.parametrize("strategy", ["MstAD", "DensityAD", "LayerAD", "Guarded"])
def test_colluding_majority_is_excluded(flower_api, strategy):
    model, replies = flower_api.create_federation(20)
    backdoor = [np.random.default_rng(1).normal(0, 0.03, a.shape).astype("f") for a in model]
    for client in range(7, 21):
        replies[client].arrays = [
            a + b for a, b in zip(replies[client].arrays, backdoor, strict=True)
        ]
    # LayerAD excludes a majority only with an anchor.
    options = {"trusted_clients": [1]} if strategy in ("LayerAD", "Guarded") else {}
    strategy = flower_api.create_strategy(strategy, **options)
    result = flower_api.run_round(strategy, model, replies)
    assert result.excluded == [str(client) for client in range(7, 21)]
    clients, matrix = strategy.verdict.correlation
    assert len(clients) == len(matrix) == 20


def test_to_networkx_has_correlations_as_edge_weights(flower_api):
    strategy = flower_api.create_strategy("LayerAD")
    flower_api.run_round(strategy, *flower_api.create_federation())
    correlation = strategy.verdict.correlation
    graph = correlation.to_networkx()
    assert tuple(graph) == correlation.clients
    assert graph.number_of_edges() == 45
    np.testing.assert_allclose(nx.to_numpy_array(graph), correlation.matrix)
