"""The correlation graph's edges, smoothed over rounds by client id."""

from collections.abc import Sequence

import numpy as np

from ...arrays import Floats, State
from .config import CONFIG


class EdgeHistory:
    """An exponential average of the edges among the `max_clients` most recently seen clients."""

    def __init__(self, max_clients: int) -> None:
        self._max_clients = max_clients
        self._clients: list[str] = []  # The most recently seen come first.
        self._edges = np.zeros((0, 0))  # NaN for a pair that has never shared a round.

    def smooth_edges(self, clients: Sequence[str], edges: Floats) -> Floats:
        """Add this round's `edges` among `clients` to the average, and return the average."""
        count, present = len(clients), set(clients)
        absent = [client for client in self._clients if client not in present]
        order = [*clients, *absent][: max(self._max_clients, count)]
        known = {client: row for row, client in enumerate(self._clients)}
        rows = [known.get(client, -1) for client in order]
        merged = np.pad(self._edges, (0, 1), constant_values=np.nan)[np.ix_(rows, rows)]
        previous = merged[:count, :count]
        smoothed = np.where(
            np.isnan(previous), edges, edges + CONFIG.edge_smoothing * (previous - edges)
        )
        merged[:count, :count] = smoothed
        self._clients, self._edges = order, merged
        return smoothed

    def state_dict(self) -> State:
        return {"clients": np.array(self._clients, dtype=str), "edges": self._edges.copy()}

    def load_state_dict(self, state: State) -> None:
        self._clients, self._edges = state["clients"].tolist(), state["edges"].copy()
