"""Removes from the model all that an excluded client contributed in earlier rounds."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from .arrays import Array, Floats, State
from .correction_limit import clip_correction, limit_correction, remove_trained_directions
from .detectors import Detection
from .probe import Probe
from .rules import Combination
from .rules.clipping import ClippedMeanRule
from .state import Stateful
from .updates import Updates
from .verdict import join_reasons

ROLLED_BACK = "contributions_rolled_back"
DEFAULT_HISTORY_BYTES = 64 * 2**20
# Bounds the matrix of weight products, which is quadratic in the number of stored clients.
MAX_STORED_CLIENTS = 1024
RETRY_COUNT = 4


@dataclass
class _Contribution:
    """A client's accepted updates since its last rollback."""

    total: Array  # Σₜ pₜ (Δₜ − the round's aggregate update), for its weights pₜ.
    weight: float = 0.0  # Σₜ pₜ
    priority: float = 0.0  # Its latest score. The lowest is evicted first.
    removed_factor: float = 0.0  # The multiple of `total` that was subtracted from the model.


class Rollback(Stateful):
    """Stores one contribution per client to the mean of `rule`, in at most `max_bytes`.

    Without a set S of clients, a round's mean changes by −Σ_{i∈S} pᵢ (Δᵢ − Δ̄) / (1 − Σ_{j∈S} pⱼ).
    The numerator is summed over rounds, and the denominator is averaged over the rounds of client
    i. That is exact if S had the same weight in all of them. If the contributions exceed
    `max_bytes`, those of the clients with the lowest scores are dropped. `limit_correction` selects
    the part to apply, and the rest is tried again in each of the next `RETRY_COUNT` rounds. Without
    a `probe`, no loss can be checked, so `remove_trained_directions` is always applied first.
    `always_clip` also applies `clip_correction` with a `probe`, whose loss misses lost robustness.
    """

    state_version = 2
    stores_updates = True

    _contributions: dict[str, _Contribution]
    _weight_products: Floats  # Σₜ pᵢₜ pⱼₜ
    _pending: Array  # The part of the correction that is not yet applied.

    def __init__(
        self,
        rule: ClippedMeanRule,
        *,
        probe: Probe | None = None,
        max_bytes: int = DEFAULT_HISTORY_BYTES,
        always_clip: bool = False,
    ) -> None:
        if not max_bytes >= 0:
            raise ValueError(f"max_history_bytes must be at least 0, not {max_bytes}")
        self._rule, self._probe, self._max_bytes = rule, probe, max_bytes
        self._always_clip = always_clip
        self.clear_state()

    def apply_rollback(
        self,
        updates: Updates,
        detection: Detection,
        combination: Combination,
        blocked_clients: Collection[str] = (),
    ) -> tuple[Detection, Combination]:
        """Remove what `detection.revoked` and `blocked_clients` contributed, and add this round."""
        self._discard_other_model(combination)
        is_revoked = detection.trust == 0 if detection.revoked is None else detection.revoked
        removable = {c for c, entry in self._contributions.items() if not entry.removed_factor}
        rows = [row for row in np.flatnonzero(is_revoked) if updates.clients[row] in removable]
        blocked = sorted(removable.intersection(blocked_clients))
        accepted_rows = np.flatnonzero(detection.trust)
        kept = updates.select_rows(accepted_rows, detection.trust[accepted_rows])
        if clients := {*blocked, *(updates.clients[row] for row in rows)}:
            correction = self._remove_contributions(clients)
            if self._probe is None:
                layers = _split_layers(correction, combination)
                correction = np.concatenate(remove_trained_directions(layers, kept))
            self._pending = correction + self._pending if self._pending.size else correction
            self._attempts_left = 1 + RETRY_COUNT
        scores = _get_scores(updates, detection)
        self._add_contributions(kept, scores, combination, self._rule.compute_scales(kept))
        if not self._pending.size:
            return detection, combination
        layers = self._apply_pending(_split_layers(self._pending, combination), combination, kept)
        reasons = list(detection.reasons or [""] * len(updates))
        for row in rows:
            reasons[row] = join_reasons([reasons[row], ROLLED_BACK])
        blocked_note = f"{ROLLED_BACK} (blocked_clients={' '.join(blocked)})" if blocked else ""
        note = "; ".join(filter(None, [detection.note, blocked_note]))
        return replace(detection, reasons=reasons, note=note), replace(combination, layers=layers)

    def record_mean(self, updates: Updates, detection: Detection, mean: Combination) -> None:
        """Add every client's contribution to the unclipped `mean`, and remove nothing."""
        self._discard_other_model(mean)
        scores = _get_scores(updates, detection)
        self._add_contributions(updates, scores, mean, np.ones(len(updates)))

    def _discard_other_model(self, combination: Combination) -> None:
        size = sum(layer.size for layer in combination.layers)
        if any(entry.total.size != size for entry in self._contributions.values()):
            self.clear_state()

    def _apply_pending(
        self, pending: list[Array], combination: Combination, kept: Updates
    ) -> list[Array]:
        """Return the layers of `combination` plus the safe part of `pending`, and keep the rest."""
        correction = clip_correction(pending, kept) if self._always_clip else pending
        offsets = limit_correction(correction, combination, kept, self._probe)
        self._attempts_left -= 1
        if offsets is pending or not self._attempts_left:
            self._pending = np.zeros(0)
        elif offsets:
            self._pending = self._pending - np.concatenate(offsets)
        return list(map(np.add, combination.layers, offsets)) if offsets else combination.layers

    def _remove_contributions(self, clients: set[str]) -> Array:
        """Return the flat correction to the model, which also renormalizes earlier rollbacks."""
        entries = list(self._contributions.values())
        is_removed = [c in clients or e.removed_factor > 0 for c, e in self._contributions.items()]
        correction: Array = np.zeros_like(entries[0].total)
        for row in np.flatnonzero(is_removed):
            entry = entries[row]
            remaining_weight = 1 - self._weight_products[row, is_removed].sum() / entry.weight
            # If S had all the weight, its contributions sum to 0, and any finite factor is right.
            factor = 1 / remaining_weight if remaining_weight > 1e-6 else 1.0
            correction -= float(factor - entry.removed_factor) * entry.total
            entry.removed_factor = factor
        return correction

    def _add_contributions(
        self, kept: Updates, scores: dict[str, float], combination: Combination, scales: Floats
    ) -> None:
        origin = np.concatenate([kept.get_global_layer(layer) for layer in kept.layers])
        self._allocate_entries(kept.clients, scores, origin)
        indices = {client: index for index, client in enumerate(self._contributions)}
        weights = np.zeros(len(indices))
        mean_update = np.concatenate(combination.layers) - origin
        for client, model, share, scale in zip(
            kept.clients, kept.models, combination.shares.tolist(), scales.tolist(), strict=True
        ):
            if entry := self._contributions.get(client):
                update = np.concatenate([model[layer] for layer in kept.layers], dtype=origin.dtype)
                update -= origin
                update *= scale
                update -= mean_update
                update *= share
                # A new array, since a saved state can still refer to the previous one.
                entry.total = np.add(update, entry.total, out=update)
                entry.weight += share
                weights[indices[client]] = share
        self._weight_products = self._weight_products + np.outer(weights, weights)

    def _allocate_entries(
        self, accepted: tuple[str, ...], scores: dict[str, float], origin: Array
    ) -> None:
        """Create entries for the `accepted` clients, and evict those beyond the memory bound."""
        entries, indices = self._contributions, {c: i for i, c in enumerate(self._contributions)}
        zeros = np.zeros_like(origin)
        for client in accepted:
            if client not in entries or entries[client].removed_factor:
                entries[client] = _Contribution(zeros)
                indices.pop(client, None)
        for client in entries.keys() & scores.keys():
            entries[client].priority = float(np.nan_to_num(scores[client]))
        capacity = int(min(self._max_bytes / origin.nbytes, MAX_STORED_CLIENTS))
        # Removed entries only refine later rollbacks. Among equal scores, recent clients stay.
        order = sorted(
            entries,
            key=lambda c: (entries[c].removed_factor > 0, -entries[c].priority, c not in scores),
        )[:capacity]
        rows = [indices.get(client, -1) for client in order]
        self._contributions = {client: entries[client] for client in order}
        self._weight_products = np.pad(self._weight_products, (0, 1))[np.ix_(rows, rows)]

    def clear_state(self) -> None:
        """Delete the stored contributions, which derive from individual clients' updates."""
        self._contributions, self._weight_products = {}, np.zeros((0, 0))
        self._pending, self._attempts_left = np.zeros(0), 0

    def state_dict(self) -> State:
        entries = list(self._contributions.values())
        if not entries:
            return {}
        return {
            "clients": np.array(list(self._contributions)),
            "totals": np.stack([entry.total for entry in entries]),
            "scalars": np.array([[e.weight, e.priority, e.removed_factor] for e in entries]),
            "weight_products": self._weight_products,
            "pending": self._pending,
            "attempts_left": np.array(self._attempts_left),
        }

    def load_state_dict(self, state: State) -> None:
        self.clear_state()
        if state:
            entries = zip(state["totals"], state["scalars"].tolist(), strict=True)
            contributions = [_Contribution(total, *scalars) for total, scalars in entries]
            self._contributions = dict(zip(state["clients"].tolist(), contributions, strict=True))
            self._weight_products = state["weight_products"]
            self._pending, self._attempts_left = state["pending"], int(state["attempts_left"])


def _split_layers(vector: Array, combination: Combination) -> list[Array]:
    return np.split(vector, np.cumsum([layer.size for layer in combination.layers])[:-1])


def _get_scores(updates: Updates, detection: Detection) -> dict[str, float]:
    scores = np.zeros(len(updates)) if detection.scores is None else detection.scores
    return dict(zip(updates.clients, scores, strict=True))
