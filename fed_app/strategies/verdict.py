"""The result of a defense for one round."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Literal, NamedTuple

from .arrays import Array, Floats

if TYPE_CHECKING:
    import networkx as nx

    from .detectors.detector import FoundTrigger

Mode = Literal["enforce", "monitor"]


@dataclass(frozen=True)
class ClientVerdict:
    """The outcome for one reply."""

    client: str
    weight: float  # The client's aggregation weight. A round's weights sum to 1 or 0.
    excluded: bool
    score: float  # The detector's or rule's score, or NaN if there is none.
    reason: str  # Why the update was excluded or modified. Empty otherwise.
    # In monitor mode, the outcome that enforce mode would have given. Otherwise None.
    if_enforced: ClientVerdict | None = None
    # By signal code, how much the signal raised this round's log-likelihood ratio.
    signals: Mapping[str, float] = field(default_factory=dict, compare=False)
    # The most correlated clients, in descending order of correlation.
    peers: Mapping[str, float] = field(default_factory=dict, compare=False)
    # See `Detection.rounds_to_return`. None if the detector does not give it.
    rounds_to_return: int | None = None

    @property
    def would_exclude(self) -> bool:
        """Whether only monitor mode kept this update."""
        return self.if_enforced is not None and self.if_enforced.excluded and not self.excluded


class Correlation(NamedTuple):
    """A detector's result: `matrix[i, j]` is the correlation of `clients[i]` and `clients[j]`."""

    clients: tuple[str, ...]
    matrix: Floats

    def to_networkx(self) -> nx.Graph:
        """Return the complete graph on the client ids, with each correlation as `weight`."""
        import networkx as nx

        graph = nx.Graph()
        graph.add_nodes_from(self.clients)
        graph.add_weighted_edges_from(
            (first, second, float(self.matrix[i, j]))
            for (i, first), (j, second) in combinations(enumerate(self.clients), 2)
        )
        return graph


@dataclass(frozen=True, eq=False)
class Verdict:
    """One round's new global model, and a record for every reply, in client order."""

    round: int
    model: list[Array] = field(repr=False)
    clients: tuple[ClientVerdict, ...]
    correlation: Correlation | None = field(default=None, repr=False)
    note: str = ""  # A warning about the round, such as too few replies.
    mode: Mode = "enforce"
    triggers: Sequence[FoundTrigger] = field(default=(), repr=False)

    @property
    def excluded(self) -> list[str]:
        """The ids of the clients with zero weight in the aggregate."""
        return [record.client for record in self.clients if record.excluded]

    @property
    def would_exclude(self) -> list[str]:
        """The ids of the clients that only monitor mode kept."""
        return [record.client for record in self.clients if record.would_exclude]

    @property
    def exclusions(self) -> dict[str, list[str]]:
        """The ids of the excluded clients, by reason."""
        return _group_by_reason(record for record in self.clients if record.excluded)

    def __str__(self) -> str:
        """Return a log line with the exclusion count and the clients grouped by reason."""
        clients_by_reason = _group_by_reason(
            r for r in self.clients if r.reason and r.reason != self.note
        )
        count = f"round {self.round}: excluded {len(self.excluded)} of {len(self.clients)}"
        parts = [count, format_reasons(clients_by_reason)]
        if self.mode == "monitor":
            unenforced = [r.if_enforced for r in self.clients if r.if_enforced and r.would_exclude]
            parts.append(f"monitor mode: would exclude {len(unenforced)}")
            parts.append(format_reasons(_group_by_reason(unenforced)))
        return "; ".join(filter(None, [*parts, self.note]))


def format_reason(code: str, **values: float) -> str:
    """Return `code` with its `values`, as in `sign_outlier (z_score=2.13, threshold=1)`."""
    fields = (
        f"{name}={value}" if isinstance(value, int) else f"{name}={value:.3g}"
        for name, value in values.items()
    )
    return f"{code} ({', '.join(fields)})"


def join_reasons(reasons: Sequence[str]) -> str:
    """Join the non-empty `reasons` into one string."""
    return ", and ".join(filter(None, reasons))


def format_reasons(by_reason: dict[str, list[str]]) -> str:
    """Return clients and their reasons, as in `2, 10 (one reason); 4 (another)`."""
    return "; ".join(f"{', '.join(clients)} ({reason})" for reason, clients in by_reason.items())


def _group_by_reason(records: Iterable[ClientVerdict]) -> dict[str, list[str]]:
    clients: dict[str, list[str]] = {}
    for record in records:
        clients.setdefault(record.reason, []).append(record.client)
    return clients
