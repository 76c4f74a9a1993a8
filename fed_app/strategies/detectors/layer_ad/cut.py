"""Finds the best-separated two-way cut of a correlation graph."""

from typing import NamedTuple

import numpy as np

from ...arrays import Floats, Indices, Mask
from .config import CONFIG

MIN_SIDE_SIZE = 2
MIN_CLIENTS = 2 * MIN_SIDE_SIZE
_VARIANCE_EPSILON = 1e-4


class Cut(NamedTuple):
    """A partition of the clients into `side` and the rest."""

    side: Mask
    separation: float  # The distance between the sides, in pooled standard deviations.

    @property
    def significance(self) -> float:
        """The separation over that of an honest federation. Few clients separate well by chance."""
        limit, small_sample_term = CONFIG.chance_separation
        return self.separation / (limit + small_sample_term / max(len(self.side) - 3, 1))

    @property
    def side_sizes(self) -> Indices:
        """For each client, the number of clients on its side."""
        return np.where(self.side, self.side.sum(), (~self.side).sum())

    def average_by_side(self, values: Floats) -> Floats:
        """Return, for each client, the mean of the rows of `values` on its side."""
        sides = (rows for rows in (self.side, ~self.side) if rows.any())
        means = np.array([values[rows].mean(axis=0) for rows in sides])
        return means.take((~self.side).astype(int), axis=0)


def find_best_cut(graph: Floats) -> Cut:
    """Return the cut with the highest separation and at least two clients on each side.

    A client's coordinate is its mean edge to one side minus its mean edge to the other. A graph of
    fewer than `MIN_CLIENTS` clients has no cut: all clients are on one side.
    """
    if len(graph) < MIN_CLIENTS:
        return Cut(np.ones(len(graph), dtype=bool), 0.0)
    sides = _split_two_means(_build_start_coordinates(graph))
    candidates, separations = [], []
    for _ in range(CONFIG.cut_refinement_count):
        sizes = sides.sum(axis=1, keepdims=True)
        coordinates = sides @ graph / (sizes - sides)
        coordinates -= ~sides @ graph / (len(graph) - sizes - ~sides)
        inside, outside = (coordinates.mean(axis=1, where=side) for side in (sides, ~sides))
        residuals = coordinates - np.where(sides, inside[:, None], outside[:, None])
        variance = np.vecdot(residuals, residuals) / (len(graph) - 2)
        separations.append((inside - outside) / np.sqrt(variance + _VARIANCE_EPSILON))
        candidates.append(sides)
        sides = _split_two_means(coordinates)
    scores = np.concatenate(separations)
    return Cut(np.concatenate(candidates)[scores.argmax()], max(float(scores.max()), 0.0))


def _build_start_coordinates(graph: Floats) -> Floats:
    """Return the degrees, and for several clients their edges minus the degrees."""
    degrees = graph.sum(axis=1) / (len(graph) - 1)
    ranks = np.linspace(0, len(graph) - 1, CONFIG.cut_start_count, dtype=int)
    # A small cluster in a large graph is found from its heaviest edges.
    heaviest = np.argsort(-graph.max(axis=1), kind="stable")[: CONFIG.cut_start_count]
    rows = np.union1d(np.argsort(degrees, kind="stable")[ranks], heaviest)
    edges = graph[rows]
    edges[np.arange(len(rows)), rows] = edges.max(axis=1)
    return np.vstack([degrees, edges - degrees])


def _split_two_means(values: Floats) -> Mask:
    """Return the 2-means partition of each row, which is exact in one dimension."""
    count = values.shape[1]
    order = np.argsort(values, axis=1, kind="stable")
    ordered = np.take_along_axis(values - values.mean(axis=1, keepdims=True), order, axis=1)
    sizes = np.arange(MIN_SIDE_SIZE, count - MIN_SIDE_SIZE + 1)
    between = ordered.cumsum(axis=1)[:, sizes - 1] ** 2 / (sizes * (count - sizes))
    sides: Mask = order.argsort(axis=1) >= sizes[between.argmax(axis=1), None]
    return sides
