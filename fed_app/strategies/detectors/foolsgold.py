"""FoolsGold (Fung et al., https://arxiv.org/abs/1808.04866)."""

from dataclasses import replace

import numpy as np

from ..adapters import find_adapter_pairs
from ..arrays import Array, Floats, State, divide_or_zero
from ..geometry import compute_cosines
from ..layout import Layout
from ..output_layer import OutputLayerOption, find_output_layer
from ..updates import Updates
from .detector import Detection, Detector


class FoolsGoldDetector(Detector):
    """Lowers the trust of clients whose cumulative updates have a high cosine similarity.

    Assumes dissimilar honest updates and at least two attackers. `confidence` is the paper's κ.
    The output layer's weights are compared, or the whole model if `output_layer` is False or cannot
    be inferred. One sum of them is stored for each of the `max_clients` most recent clients.
    Without `use_history`, only the current round's updates are compared.
    """

    stores_updates = True

    def __init__(
        self,
        *,
        confidence: float = 1.0,
        max_clients: int = 1000,
        output_layer: OutputLayerOption = None,
        use_history: bool = True,
    ) -> None:
        if not confidence > 0 or max_clients < 1:
            raise ValueError("confidence and max_clients must be positive")
        self.confidence = confidence
        self.max_clients = max_clients
        self.output_layer = output_layer
        self.use_history = use_history
        self._history: dict[str, Array] = {}  # The least recently seen client comes first.

    def check_model(self, layout: Layout) -> None:
        find_output_layer(layout, self.output_layer)

    def detect(self, updates: Updates) -> Detection:
        compared = self._select_compared_layers(updates)
        history = self._update_history(compared) if self.use_history else compared
        if len(updates) < 2:
            return Detection.from_too_few_updates(updates)
        similarity = compute_cosines(history)
        np.fill_diagonal(similarity, 0.0)
        trust = compute_learning_rates(similarity, self.confidence)
        reasons = ["" if rate else "similar_update_history" for rate in trust]
        return Detection(trust, similarity.max(axis=1), reasons, similarity)

    def _select_compared_layers(self, updates: Updates) -> Updates:
        """Return the output layer's part of `updates`, or all of `updates`."""
        layer = find_output_layer(updates.layout, self.output_layer)
        model_size = sum(updates.layout.arrays[index].size for index in updates.layers)
        # A loaded history of the whole model continues, unless `output_layer` is explicit.
        has_model_history = any(total.size == model_size for total in self._history.values())
        if not layer or (has_model_history and self.output_layer is None):
            return updates
        rows = zip(updates.clients, updates.models, strict=True)
        return Updates.of(
            {client: [model[layer.array_index]] for client, model in rows},
            [updates.get_global_layer(layer.array_index)],
        )

    def _update_history(self, updates: Updates) -> Updates:
        base = np.concatenate([updates.get_global_layer(layer) for layer in updates.layers])
        if any(total.shape != base.shape for total in self._history.values()):
            raise ValueError("FoolsGold's history belongs to another model size or output_layer")
        for client, model in zip(updates.clients, updates.models, strict=True):
            total = np.concatenate([model[layer] for layer in updates.layers]) - base
            total += self._history.pop(client, 0)
            self._history[client] = total
        for client in list(self._history)[: -max(self.max_clients, len(updates))]:
            del self._history[client]
        if find_adapter_pairs(updates.layout):
            # A sum of LoRA products B·A has unbounded rank, so `_history` sums the updates of A and
            # B. Each sum is added to the global factors, and the resulting products are compared.
            models = [_to_model(updates, base + self._history[c]) for c in updates.clients]
            return replace(updates, models=models, _squared_norms={})
        sums = {client: [self._history[client]] for client in updates.clients}
        return Updates.of(sums, [np.zeros_like(base)])

    def state_dict(self) -> State:
        return {
            "clients": np.array(list(self._history), dtype=str),
            "history": np.array(list(self._history.values())),
        }

    def load_state_dict(self, state: State) -> None:
        rows = zip(state["clients"].tolist(), state["history"], strict=True) if state else ()
        self._history = {client: row.copy() for client, row in rows}


def _to_model(updates: Updates, values: Array) -> list[Array]:
    """Return the global model's flat arrays, with the concatenated `values` as trained layers."""
    model = [array.ravel() for array in updates.layout.arrays]
    offsets = np.cumsum([model[layer].size for layer in updates.layers])[:-1]
    for layer, part in zip(updates.layers, np.split(values, offsets), strict=True):
        model[layer] = part
    return model


def compute_learning_rates(similarity: Floats, confidence: float) -> Floats:
    """Compute FoolsGold's Algorithm 1 from the zero-diagonal cosine matrix `similarity`."""
    peak = similarity.max(axis=1)
    # FoolsGold's pardoning step: multiply similarity[i, j] by min(1, peak[i] / peak[j]).
    pardon = np.where(peak[:, None] < peak, divide_or_zero(peak[:, None], peak), 1.0)
    rates = np.clip(1.0 - (similarity * pardon).max(axis=1), 0.0, 1.0)
    rates = np.minimum(divide_or_zero(rates, rates.max(keepdims=True)), 0.99)
    with np.errstate(divide="ignore"):
        return np.clip(confidence * (np.log(rates / (1.0 - rates)) + 0.5), 0.0, 1.0)
