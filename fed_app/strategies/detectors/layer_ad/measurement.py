"""Computes the correlation graph and every available signal for a round."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ...arrays import Floats, Indices, State
from ...correlation import compute_layer_correlation
from ...layout import Layout
from ...output_layer import OutputLayer, OutputLayerOption, find_output_layer
from ...probe import Probe
from ...updates import AnchorFn, Updates
from ..detector import FoundTrigger
from .cut import Cut
from .edge_history import EdgeHistory
from .signals import SIGNAL_CLASSES, Requirement, RoundContext, Signal
from .signals.anchor_correlation import AnchorCorrelation
from .signals.sample_fit import SampleFit
from .signals.sparse_trigger import SparseTrigger


class Measurement(NamedTuple):
    """A round's graph and statistics. `statistics` omits the signals that were skipped."""

    graph: Floats
    cut: Cut
    output_count: int  # The number of classes, or 0 if it is unknown.
    statistics: dict[str, Floats]  # By signal code, client × statistic.

    @property
    def has_anchor(self) -> bool:
        """Whether server samples, trusted clients or `anchor_fn` can identify the honest side."""
        return bool(self.statistics.keys() & {AnchorCorrelation.code, SampleFit.code})


class SignalSet:
    """All signals, and the state that they keep between rounds. See `LayerADDetector`."""

    def __init__(
        self,
        *,
        probe: Probe | None,
        anchor_fn: AnchorFn | None,
        output_layer: OutputLayerOption,
        max_clients: int,
    ) -> None:
        self._probe, self._anchor_fn, self._output_layer = probe, anchor_fn, output_layer
        self._edges = EdgeHistory(max_clients)
        self.signals: dict[str, Signal] = {cls.code: cls() for cls in SIGNAL_CLASSES}

    def inspect_model(self, layout: Layout) -> tuple[Requirement, OutputLayer | None, int]:
        """Return the requirements that `layout` and the probe meet, its output layer and width."""
        available, class_count, probe = Requirement.NONE, None, self._probe
        if probe:
            class_count, is_differentiable = probe.compute_signature(layout.arrays)
            available |= Requirement.FORWARD_PASS
            if is_differentiable and probe.supports_triggers:
                available |= Requirement.INPUT_GRADIENTS
            if probe.compute_layer_inputs:
                available |= Requirement.ACTIVATIONS
            if probe.task == "regression":
                return available, None, 2 * class_count
        if output_layer := find_output_layer(layout, self._output_layer, class_count):
            class_count = layout.arrays[output_layer.array_index].shape[output_layer.class_axis]
            if class_count > 2:
                available |= Requirement.OUTPUT_LAYER
        return available, output_layer, class_count or 0

    def measure_round(
        self, updates: Updates, trusted_clients: Collection[str], rng: np.random.Generator
    ) -> Measurement:
        """Return the statistics of `updates`, and add the round to the signals' state."""
        return self.measure_context(self.build_context(updates, trusted_clients, rng))

    # An attacker's model can overflow. The signals and `compute_features` bound the results.
    @np.errstate(all="ignore")
    def build_context(
        self, updates: Updates, trusted_clients: Collection[str], rng: np.random.Generator
    ) -> RoundContext:
        """Return the signals' inputs for `updates`, and add the round to the graph's edges."""
        available, output_layer, output_count = self.inspect_model(updates.layout)
        nodes = updates.append_anchor(self._anchor_fn) if self._anchor_fn else updates
        correlation = np.nan_to_num(compute_layer_correlation(nodes))
        edges = self._edges.smooth_edges(nodes.clients, correlation)
        count = len(updates)
        is_anchor = [
            row >= count or client in trusted_clients for row, client in enumerate(nodes.clients)
        ]
        anchor_edges = None
        if any(is_anchor):
            available |= Requirement.ANCHOR
            anchor_edges = compute_anchor_edges(edges, np.flatnonzero(is_anchor))[:count]
        return RoundContext(
            updates=updates,
            graph=edges[:count, :count],
            rng=rng,
            available=available,
            output_count=output_count,
            output_layer=output_layer,
            anchor_edges=anchor_edges,
            probe=self._probe,
        )

    @np.errstate(all="ignore")
    def measure_context(
        self, context: RoundContext, known: Mapping[str, Floats] | None = None
    ) -> Measurement:
        """Return the statistics of every available signal. Those in `known` are not computed."""
        statistics = dict(known or {})
        statistics |= {
            code: np.stack(values, axis=1)
            for code, signal in self.signals.items()
            if code not in statistics
            and signal.requirement in context.available
            and (values := signal.compute_statistics(context))
        }
        return Measurement(context.graph, context.cut, context.output_count, statistics)

    def measure_subset(
        self, context: RoundContext, measurement: Measurement, rows: Indices
    ) -> Measurement:
        """Return `measurement` for a new cut of the clients `rows`, without running any model."""
        known = {
            code: values[rows]
            for code, values in measurement.statistics.items()
            if not self.signals[code].uses_cut
        }
        return self.measure_context(context.select_rows(rows), known)

    def get_strong_triggers(self) -> list[FoundTrigger]:
        """Return the triggers for which the last round had strong evidence."""
        signal = self.signals[SparseTrigger.code]
        assert isinstance(signal, SparseTrigger)
        return signal.strong_triggers

    def state_dict(self) -> State:
        state = self._edges.state_dict()
        for signal in self.signals.values():
            state |= signal.state_dict()
        return state

    def load_state_dict(self, state: State) -> None:
        self._edges.load_state_dict(state)
        for signal in self.signals.values():
            signal.load_state_dict(state)


def compute_anchor_edges(edges: Floats, anchors: Indices) -> Floats:
    """Return each node's mean edge to `anchors`. An anchor's own edge is its heaviest one."""
    rows = edges[anchors]
    rows[np.arange(len(anchors)), anchors] = rows.max(axis=1)
    means: Floats = rows.mean(axis=0)
    return means
