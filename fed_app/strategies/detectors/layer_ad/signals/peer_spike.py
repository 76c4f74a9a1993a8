"""An input direction that one client's update has and other clients' updates lack."""

import numpy as np

from ....arrays import Array, Floats, divide_or_zero
from ....layout import Layout
from ..config import CONFIG
from .signal import RoundContext, Signal

# These bound the cost on a large first layer and in a large federation.
MAX_ROW_COUNT, MAX_COLUMN_COUNT, MAX_PEER_COUNT = 64, 1024, 12
POWER_ITERATION_COUNT = 4
_BATCH_SIZE = 32  # The clients that are whitened at once, which bounds peak memory.


class PeerSpike(Signal):
    """log ‖Δᵢ (Σⱼ + λI)^(−1/2)‖₂² in the first layer, where Σⱼ = ΔⱼᵀΔⱼ for a peer j, and ‖Δ‖ = 1.

    A peer's update spans the inputs that it trained on. An attacker's inputs are an honest client's
    plus a trigger, so its update has a spike relative to an honest peer's, but not the reverse.
    That asymmetry does not depend on which side is larger. `spike_agreement` is the highest cosine
    between the client's spike direction and another client's.
    """

    code = "peer_spike"
    responds_to_adversarial_training = True
    statistics = ("max_peer_spike", "median_peer_spike", "peer_spike_asymmetry", "spike_agreement")

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        updates, layer, count = context.updates, context.matrices[0], len(context.updates)
        if count < 2:
            return []
        weights = updates.get_global_layer(layer)
        deltas = np.array(
            [_to_unit_rows(m[layer] - weights, updates.layout, layer) for m in updates.models]
        )
        peers = np.unique(np.linspace(0, count - 1, MAX_PEER_COUNT).round().astype(int))
        spikes, directions = map(
            np.array, zip(*(_find_spikes(deltas, deltas[j]) for j in peers), strict=True)
        )
        spikes[np.arange(len(peers)), peers] = np.nan
        typical = np.nanmedian(spikes, axis=0)
        direction = directions[np.nanargmax(spikes, axis=0), np.arange(count)]
        agreement = np.abs(direction @ direction.T) * ~np.eye(count, dtype=bool)
        return [np.nanmax(spikes, axis=0), typical, typical - typical.min(), agreement.max(axis=1)]


def _to_unit_rows(delta: Array, layout: Layout, layer: int) -> Array:
    """Return the flat `delta` with norm 1 and a row per output unit."""
    rows = layout.view_as_rows(layer, delta)[:MAX_ROW_COUNT, :MAX_COLUMN_COUNT].copy()
    return divide_or_zero(rows, np.linalg.norm(rows, axis=(0, 1), keepdims=True)).astype(np.float32)


def _find_spikes(deltas: Floats, peer: Floats) -> tuple[Floats, Floats]:
    """Return the log top eigenvalue and eigenvector of each of `deltas`, whitened by `peer`."""
    _, singular_values, basis = np.linalg.svd(peer, full_matrices=False)
    ridge = CONFIG.covariance_shrinkage / peer.shape[1]
    gains = 1 - np.sqrt(ridge / (singular_values**2 + ridge))
    batches = (deltas[start : start + _BATCH_SIZE] for start in range(0, len(deltas), _BATCH_SIZE))
    direction = np.concatenate(
        [_run_power_iteration(batch - (batch @ basis.T * gains) @ basis) for batch in batches]
    )
    values = np.linalg.norm(direction, axis=2)
    return np.log(values[:, 0] + 1e-6), divide_or_zero(direction[:, 0], values)


def _run_power_iteration(matrices: Floats) -> Floats:
    """Return the top eigenvector of MᵀM times its eigenvalue, as one row, for each matrix M."""
    rows = np.vecdot(matrices, matrices).argmax(axis=1)
    direction: Floats = matrices[np.arange(len(matrices)), rows][:, None]
    for _ in range(POWER_ITERATION_COUNT):
        direction /= np.linalg.norm(direction, axis=2, keepdims=True) + 1e-30
        direction = (direction @ matrices.mT) @ matrices
    return direction
