"""The interface of a detector."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Floats, Indices, Mask
from ..layout import Layout
from ..probe import Probe
from ..state import Stateful
from ..updates import Updates


@dataclass(frozen=True, eq=False)
class FoundTrigger:
    """A pattern that switches a client's model to class `target`. It sets `values` in `mask`."""

    target: int
    mask: Mask
    values: Array

    def stamp_inputs(self, inputs: Array) -> Array:
        """Return a copy of the batch `inputs` with the pattern on every sample."""
        return np.where(self.mask, self.values, inputs).astype(inputs.dtype)


@dataclass(frozen=True)
class Detection:
    """A detector's result, with one entry per row of the updates."""

    trust: Floats  # A multiplier of each client's weight. 0 excludes the client.
    scores: Floats | None = None
    reasons: Sequence[str] | None = None
    correlation: Floats | None = None
    note: str = ""  # A warning about the round, such as too few replies.
    # The clients whose earlier contributions a `Rollback` removes. Default: all with trust 0.
    revoked: Mask | None = None
    triggers: Sequence[FoundTrigger] = ()  # `Defense` audits the new global model for these.
    # By signal code, how much the signal raised each client's log-likelihood ratio.
    signals: Mapping[str, Floats] | None = None
    # For an excluded client, the number of rounds that it must take part in until one is accepted,
    # if they add no evidence. 0 for an accepted client.
    rounds_to_return: Indices | None = None

    @classmethod
    def excluding(
        cls,
        excluded: Mask | Sequence[bool],
        reason: str,
        scores: Floats | None = None,
        correlation: Floats | None = None,
    ) -> Detection:
        """Return trust 0 and `reason` for the `excluded` clients, and trust 1 for the others."""
        reasons = [reason if out else "" for out in excluded]
        return cls(np.where(excluded, 0.0, 1.0), scores, reasons, correlation)

    @classmethod
    def from_reasons(cls, reasons: Sequence[str], scores: Floats | None = None) -> Detection:
        """Return trust 0 for the clients with a non-empty reason, and trust 1 for the others."""
        return cls(np.array([0.0 if reason else 1.0 for reason in reasons]), scores, reasons)

    @classmethod
    def from_too_few_updates(cls, updates: Updates) -> Detection:
        """Return trust 1 for all clients, with a `note` that the reply count is too low."""
        return cls(
            np.ones(len(updates)),
            note="too few replies for outlier detection, so none was excluded",
        )


class Detector(Stateful, ABC):
    """Assigns each client a trust score. Subclasses implement `detect`. See also `Stateful`."""

    # Whether to skip the detector in a round whose replies are all identical.
    needs_distinct_updates = True
    # The server's samples, or None. `confirm_bounds` also uses the probe to verify example counts.
    probe: Probe | None = None
    # Whether `detect` never excludes `trusted_clients`.
    supports_trust = False
    trusted_clients: frozenset[str] = frozenset()

    @abstractmethod
    def detect(self, updates: Updates) -> Detection:
        """Return the trust, scores and reasons for one round of one or more `updates`."""

    def check_model(self, layout: Layout) -> None:
        """Raise `ValueError` if the global model `layout` is unsupported. Called before round 1."""
        if self.probe:
            self.probe.check_model(layout)

    def prepare_model(self, layout: Layout, server_round: int) -> list[Array] | None:
        """Return the arrays that replace the global model before a round's broadcast, or None."""
        return None

    def changes_model(self) -> bool:
        """Return whether this detector overrides `prepare_model`."""
        return type(self).prepare_model is not Detector.prepare_model

    def trust_client(self, client: str) -> None:
        """Add `client` to `trusted_clients`. Extend this to delete the evidence against it."""
        self.trusted_clients |= {client}

    def untrust_client(self, client: str) -> None:
        """Remove `client` from `trusted_clients`."""
        self.trusted_clients -= {client}

    def finish(self) -> None:
        """Delete the state that could reveal client data. Called after the last round."""
        return
