"""Plots the correlation between client updates as a matrix and as a spanning tree."""

from collections.abc import Sequence
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import NDArray

from fed_app.reporting.report.page import Chart
from fed_app.reporting.report.style import (
    BLACK,
    BLUE,
    GREEN,
    ORANGE,
    VERMILION,
    create_figure,
    select_ticks,
)
from fed_app.reporting.report.verdicts import ROLES, Row, get_client_sort_key
from fed_app.storage.decision_log import FLAGGED_DECISIONS, get_decision

Matrix = NDArray[Any]

PRUNING_NEIGHBOR_COUNT = 10
ROLE_STYLES = {
    "attacker": (VERMILION, "^"),
    "former-attacker": (ORANGE, "v"),
    "attacked": (GREEN, "s"),
    "honest": (BLUE, "o"),
    "": (BLUE, "o"),
}


def build_graph_chart(correlation: Matrix, clients: Sequence[Row]) -> Chart | None:
    """Plot `correlation`. `clients` has the last round's `clients.csv` rows, in matrix order."""
    if len(clients) < 2:
        return None
    order = sorted(range(len(clients)), key=lambda index: get_client_sort_key(clients[index]))
    matrix = np.nan_to_num(correlation[np.ix_(order, order)].astype(float))
    clients = [clients[index] for index in order]
    figure = create_figure(5.2)
    matrix_axes, graph_axes = figure.subplots(1, 2)
    # Mask the diagonal, whose constant value would compress the color scale.
    off_diagonal = np.where(np.eye(len(matrix)), np.nan, matrix)
    image = matrix_axes.imshow(off_diagonal, "cividis", aspect="auto")
    figure.colorbar(image, ax=matrix_axes, label="Correlation", location="top", aspect=30, pad=0.02)
    names = [row["client"] for row in clients]
    matrix_axes.set_xticks(*select_ticks(names, 10), rotation=90 * (max(map(len, names)) > 4))
    matrix_axes.set_yticks(*select_ticks(names, 10))
    matrix_axes.set(xlabel="Client", ylabel="Client")
    _draw_graph(graph_axes, matrix, clients)
    figure.legend(loc="outside right center", labelspacing=1)
    caption = (
        "Correlation of updates in the last round. The graph shows the maximum spanning tree in a "
        "spectral layout. Dashed cut edges connect a flagged client to a kept client."
    )
    return Chart("correlation", "Correlation graph", caption, figure)


def _draw_graph(axes: Axes, matrix: Matrix, clients: Sequence[Row]) -> None:
    positions, edges = compute_layout(matrix), compute_spanning_tree(matrix)
    decisions = np.array([get_decision(row) for row in clients])
    excluded = np.isin(decisions, FLAGGED_DECISIONS)
    roles = np.array([row["role"] for row in clients])
    cut = excluded[edges[:, 0]] != excluded[edges[:, 1]]
    axes.add_collection(LineCollection(list(positions[edges[~cut]]), colors="#BBBBBB", lw=0.7))
    if cut.any():
        segments = list(positions[edges[cut]])
        axes.add_collection(LineCollection(segments, colors=BLACK, ls="--", lw=1.1, label="cut"))
    for role, (color, marker) in ROLE_STYLES.items():
        for verdict in "kept", *FLAGGED_DECISIONS:
            if (mask := (roles == role) & (decisions == verdict)).any():
                axes.scatter(
                    positions[mask, 0],
                    positions[mask, 1],
                    s=np.clip(1500 / len(clients), 12, 50),
                    marker=marker,
                    edgecolors=color,
                    facecolors=color if verdict == "kept" else "white",
                    label=",\n".join(filter(None, [ROLES[role], verdict])),
                    zorder=3,
                )
    axes.set(xlabel="First spectral coordinate", ylabel="Second spectral coordinate")
    axes.set(xticks=[], yticks=[])


def compute_layout(correlation: Matrix) -> Matrix:
    """Return the spectral layout of the complete correlation graph, as one (x, y) row per client.

    Double centering gives all nodes the same weighted degree, so the Laplacian's eigenvectors are
    the principal coordinates of `correlation` and no low-degree node dominates an axis.
    """
    weights = correlation.copy()
    np.fill_diagonal(weights, 1)
    weights -= weights.mean(axis=0)
    weights -= weights.mean(axis=1, keepdims=True)
    graph = nx.from_numpy_array(np.triu(weights - weights.min() + 1, k=1))
    # `spectral_layout` puts both nodes of a two-node graph at the origin.
    layout = nx.spectral_layout(graph) if len(graph) > 2 else nx.circular_layout(graph)
    positions = np.array([layout[node] for node in graph])
    # An eigenvector's sign is arbitrary: make each axis's largest coordinate positive.
    return np.asarray(positions * np.sign(positions[abs(positions).argmax(axis=0), [0, 1]]))


def compute_spanning_tree(correlation: Matrix) -> Matrix:
    """Return the edges of the maximum spanning tree, as one pair of client indices per row."""
    weights = np.where(np.eye(len(correlation)), -np.inf, correlation)
    # The minimum-weight edge of a triangle is not needed for a maximum spanning tree. Removing such
    # edges first reduces the input of NetworkX to a small fraction of the n² edges.
    is_redundant = np.zeros(weights.shape, bool)
    for neighbors in np.argsort(-weights, axis=1)[:, :PRUNING_NEIGHBOR_COUNT].T:
        neighbor_weights = weights[np.arange(len(weights)), neighbors, None]
        is_redundant |= np.minimum(neighbor_weights, weights[neighbors]) > weights
    candidates = np.argwhere(np.triu(~(is_redundant | is_redundant.T), k=1)).tolist()
    graph = nx.Graph((i, j, {"weight": weights[i, j]}) for i, j in candidates)
    return np.array(list(nx.maximum_spanning_edges(graph, data=False)))
