"""A round's updates: one row per client, never stacked into one matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .arrays import Array, Floats, Indices
from .layout import Layout, get_working_dtype
from .replies import wire
from .replies.validation import Reply, ReplyValidator

type AnchorFn = Callable[[int, list[Array]], list[Array]]
"""Maps (round, global arrays) to the arrays after training on the server's samples."""

ANCHOR = "<anchor>"

# The block size balances cache misses against per-call overhead.
_BLOCK_VALUES = 1 << 19
_MIN_BLOCK_WIDTH = 4096


@dataclass(frozen=True, eq=False)
class Updates:
    """The clients' models minus the global model, over the trained layers.

    Rows are views of the replies' bytes. Computations process the rows in column blocks through one
    reused buffer, which limits peak memory.
    """

    layout: Layout
    clients: tuple[str, ...]
    models: Sequence[Sequence[Array]]  # Per client, every array of its reply, flattened.
    weights: Floats  # Example counts, capped by `bound_counts`.
    trust: Floats  # The detector's multiplier of each weight; 1 before detection.
    metrics: Sequence[Mapping[str, Any]]  # Client-reported metrics, not validated.
    round: int = 1
    rejected: int = 0  # The number of replies that failed validation.
    claims: Floats | None = None  # Reported example counts, before the automatic cap.
    # Multipliers of the norm bound from `confirm_bounds`, keyed by client id.
    norm_factors: Mapping[str, float] = field(default_factory=dict)
    source: Updates | None = None  # The `Updates` from which `select_rows` created this subset.
    _squared_norms: dict[str, float] = field(default_factory=dict, repr=False)
    _anchors: dict[AnchorFn, list[Array]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls,
        models: Mapping[str, Sequence[Array]],
        model: Sequence[Array],
        *,
        weights: Sequence[float] | None = None,
        round: int = 1,
    ) -> Updates:
        """Build `Updates` from the clients' `models` and the global `model`, without validation."""
        count = len(models)
        rows = [[np.ravel(array) for array in arrays] for arrays in models.values()]
        counts = np.ones(count) if weights is None else np.array(weights, dtype=float)
        return cls(Layout(model), tuple(models), rows, counts, np.ones(count), [{}] * count, round)

    def __len__(self) -> int:
        return len(self.clients)

    @property
    def layers(self) -> list[int]:
        """The indices of the arrays with `Role.WEIGHT`."""
        return self.layout.trained

    def get_global_layer(self, layer: int) -> Array:
        """Return the global model's `layer`, flattened and converted to the working dtype."""
        array = self.layout.arrays[layer]
        return array.astype(get_working_dtype(array), copy=False).ravel()

    def select_rows(self, rows: Indices, trust: Floats | None = None) -> Updates:
        """Return the subset `rows`, optionally with a new `trust`."""
        return replace(
            self,
            clients=tuple(self.clients[row] for row in rows),
            models=[self.models[row] for row in rows],
            weights=self.weights[rows],
            trust=self.trust[rows] if trust is None else trust,
            metrics=[self.metrics[row] for row in rows],
            claims=None if self.claims is None else self.claims[rows],
            source=self,
        )

    def append_anchor(self, anchor_fn: AnchorFn) -> Updates:
        """Append the server's update as the row `ANCHOR`. `anchor_fn` runs once per round."""
        if anchor_fn not in self._anchors:
            trained = anchor_fn(self.round, [array.copy() for array in self.layout.arrays])
            reply = Reply(ANCHOR, [wire.encode_array(np.asarray(array)) for array in trained], 1)
            try:
                self._anchors[anchor_fn] = ReplyValidator(self.layout).decode_reply(reply)
            except wire.MalformedError as error:
                raise ValueError(f"anchor_fn returned an unusable model: {error}") from None
        return replace(
            self,
            clients=(*self.clients, ANCHOR),
            models=[*self.models, self._anchors[anchor_fn]],
            weights=np.append(self.weights, 0.0),
            trust=np.append(self.trust, 1.0),
            metrics=[*self.metrics, {}],
            claims=None,
        )

    def iterate_blocks(
        self, layer: int, origin: Array | None = None
    ) -> Iterator[tuple[slice, Array]]:
        """Yield column ranges of `layer` with their clients × columns block of updates.

        The block is scratch space, overwritten by the next one. `origin` replaces the global
        model as the point that is subtracted.
        """
        origin = self.get_global_layer(layer) if origin is None else origin
        for columns, block in self.iterate_model_blocks(layer):
            block -= origin[columns]
            yield columns, block

    def iterate_model_blocks(self, layer: int) -> Iterator[tuple[slice, Array]]:
        """Like `iterate_blocks`, but yield the clients' weights instead of their updates."""
        reference = self.layout.arrays[layer]
        rows = [model[layer] for model in self.models]
        width = max(_MIN_BLOCK_WIDTH, _BLOCK_VALUES // len(rows))
        # A row stride that is a multiple of 256 causes cache conflict misses.
        width = min(reference.size, width if width % 256 else width + 16)
        scratch = np.empty(len(rows) * width, get_working_dtype(reference))
        for start in range(0, reference.size, width):
            columns = slice(start, min(start + width, reference.size))
            block = scratch[: len(rows) * (columns.stop - start)]
            np.concatenate([row[columns] for row in rows], out=block)
            yield columns, block.reshape(len(rows), -1)

    def norms(self) -> Floats:
        """Return each update's Euclidean norm, from the cache if available."""
        if any(client not in self._squared_norms for client in self.clients):
            squares = np.zeros(len(self))
            for layer in self.layers:
                for _, block in self.iterate_blocks(layer):
                    squares += np.vecdot(block, block)
            self.record_squared_norms(squares)
        norms: Floats = np.sqrt([self._squared_norms[client] for client in self.clients])
        return norms

    def record_squared_norms(self, squares: Floats) -> None:
        """Cache the squared norms `squares`. Selections of these rows share the cache."""
        self._squared_norms.update(zip(self.clients, squares.tolist(), strict=True))

    def apply_weighted_sum(self, coefficients: Floats) -> list[Array]:
        """Return the trained layers of: global model + Σ coefficient × update."""
        rows = np.flatnonzero(coefficients)
        if len(rows) == 0:
            return [self.get_global_layer(layer) for layer in self.layers]
        if len(rows) == 1 and coefficients[rows[0]] == 1:
            return [self.models[rows[0]][layer] for layer in self.layers]
        used = self.select_rows(rows)
        stepped = []
        for layer in self.layers:
            values = self.get_global_layer(layer).copy()
            factors = coefficients[rows].astype(values.dtype)
            for columns, block in used.iterate_blocks(layer):
                values[columns] += factors @ block
            stepped.append(values)
        return stepped
