"""The interface of a rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ..arrays import Array, Floats
from ..layout import Layout
from ..state import Stateful
from ..updates import Updates


@dataclass(frozen=True)
class Combination:
    """A rule's result. `shares`, `scores` and `reasons` have one entry per row of the updates."""

    layers: list[Array]  # The new values of `updates.layers`, flattened.
    shares: Floats  # Each client's aggregation weight. 0 marks the client as excluded.
    scores: Floats | None = None
    reasons: Sequence[str] | None = None


class TooFewRepliesError(ValueError):
    """The number of updates is below the minimum that the rule's `option` sets."""

    def __init__(self, *args: object, option: str = "num_malicious_clients") -> None:
        super().__init__(*args)
        self.option = option


class Rule(Stateful, ABC):
    """Aggregates updates into the next global model. See `Stateful` for saving state."""

    @abstractmethod
    def combine(self, updates: Updates) -> Combination:
        """Aggregate `updates`. Raising `TooFewRepliesError` leaves the global model unchanged."""

    def check_model(self, layout: Layout) -> None:
        """Raise `ValueError` if the global model `layout` is unsupported. Called before round 1."""
        return

    def check_client_count(self, clients: int) -> None:
        """Raise `TooFewRepliesError` if `clients` is below the rule's minimum client count."""
        return
