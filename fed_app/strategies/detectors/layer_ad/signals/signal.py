"""The interface of a signal, and the round's data that signals read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cached_property
from typing import ClassVar

import numpy as np

from ....arrays import Floats, Indices, State
from ....output_layer import OutputLayer
from ....probe import Probe
from ....updates import Updates
from ..cut import Cut, find_best_cut
from ..samples import RoundSamples


class Requirement(Flag):
    """What a signal needs besides the updates."""

    NONE = 0
    OUTPUT_LAYER = auto()
    ANCHOR = auto()  # Trusted clients or `anchor_fn`.
    FORWARD_PASS = auto()
    ACTIVATIONS = auto()
    INPUT_GRADIENTS = auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundContext:
    """One round's inputs to the signals. A signal's `requirement` implies what is set."""

    updates: Updates
    graph: Floats
    rng: np.random.Generator
    available: Requirement
    output_count: int  # The number of classes, or 0 if it is unknown.
    output_layer: OutputLayer | None = None
    anchor_edges: Floats | None = None  # Each client's mean edge to the anchors.
    probe: Probe | None = None
    source: tuple[RoundContext, Indices] | None = None  # The origin of `select_rows`.

    def select_rows(self, rows: Indices) -> RoundContext:
        """Return the context of the clients `rows`, which has its own cut."""
        return replace(
            self,
            updates=self.updates.select_rows(rows),
            graph=self.graph[np.ix_(rows, rows)],
            anchor_edges=None if self.anchor_edges is None else self.anchor_edges[rows],
            source=(self, rows),
        )

    @cached_property
    def cut(self) -> Cut:
        return find_best_cut(self.graph)

    @cached_property
    def samples(self) -> RoundSamples:
        if self.source:
            context, rows = self.source
            return context.samples.select_rows(rows)
        assert self.probe is not None
        return RoundSamples(self.probe, self.updates, self.rng)

    @cached_property
    def matrices(self) -> list[int]:
        """The indices of the trained weight matrices, or of all trained arrays if there is none."""
        layers, arrays = self.updates.layers, self.updates.layout.arrays
        return [layer for layer in layers if arrays[layer].ndim > 1] or layers


class Signal(ABC):
    """Gives each client scale-free statistics of its update."""

    code: ClassVar[str]  # The reason code of a decision that rests mostly on this signal.
    requirement: ClassVar[Requirement] = Requirement.NONE
    statistics: ClassVar[tuple[str, ...]]
    uses_cut: ClassVar[bool] = False  # Whether another cut changes the statistics.
    responds_to_adversarial_training: ClassVar[bool] = False  # If so, it is skipped for trainers.

    @abstractmethod
    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        """Return one array per entry of `statistics`, with one value per client."""

    def describe_client(self, row: int) -> str:
        """Return `name=value, ` pairs for the reason of client `row` in the last round."""
        return ""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        return
