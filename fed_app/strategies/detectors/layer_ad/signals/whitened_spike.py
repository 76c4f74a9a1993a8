"""A direction in a layer's update that the layer's clean inputs do not explain."""

import numpy as np

from ....arrays import Array, Floats, divide_or_zero
from ....whitening import InputSpectrum
from ..config import CONFIG
from .signal import Requirement, RoundContext, Signal

# A larger model has this many of its layers examined, evenly spaced, which bounds the cost.
MAX_LAYER_COUNT = 10


class WhitenedSpike(Signal):
    """The spectrum of Δ (Σ + λI)^(−1/2), where Σ is the second moment of a layer's clean inputs.

    A gradient is a sum of outer products with the layer's inputs. Whitening therefore flattens the
    spectrum of an update from clean inputs, and amplifies a trigger's direction. `spike` is the top
    squared singular value over ‖Δ‖², and `rank_one_share` is its share of the spectrum.
    """

    code = "whitened_spike"
    requirement = Requirement.ACTIVATIONS
    statistics = tuple(
        f"{layers}_{name}"
        for name in ("spike", "rank_one_share")
        for layers in ("first", "last", "mean", "max_excess")
    )

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        updates, probe = context.updates, context.probe
        assert probe is not None
        assert probe.compute_layer_inputs is not None
        layer_inputs = probe.compute_layer_inputs(updates.layout.arrays, probe.inputs)
        if not (layers := [layer for layer in layer_inputs if layer in updates.layers]):
            return []
        spikes, shares = [], []
        for index in np.unique(np.linspace(0, len(layers) - 1, MAX_LAYER_COUNT).round()):
            layer = layers[int(index)]
            spectrum, weights = InputSpectrum(layer_inputs[layer]), updates.get_global_layer(layer)
            energies = [_compute_energies(m[layer] - weights, spectrum) for m in updates.models]
            top, total, unwhitened = np.array(energies, dtype=float).T
            spikes.append(np.log(divide_or_zero(top, unwhitened) + 1e-6))
            shares.append(np.log(divide_or_zero(top, total) + 1e-6))
        return [*_summarize_layers(np.array(spikes)), *_summarize_layers(np.array(shares))]


def _compute_energies(delta: Array, spectrum: InputSpectrum) -> tuple[float, float, float]:
    """Return the whitened update's top and summed squared singular values, and ‖`delta`‖²."""
    matrix = delta.reshape(-1, spectrum.width)
    if len(matrix) > spectrum.width:
        matrix = np.linalg.qr(matrix, mode="r")  # The same singular values, in fewer rows.
    gram, projected = matrix @ matrix.T, matrix @ spectrum.basis
    gains = spectrum.compute_gains(CONFIG.covariance_shrinkage)
    whitened = np.nan_to_num(gram - (projected * gains) @ projected.T)
    return np.linalg.eigvalsh(whitened)[-1], whitened.trace(), gram.trace()


def _summarize_layers(values: Floats) -> list[Floats]:
    excess = values - np.quantile(values, 0.25, axis=1, keepdims=True)
    return [values[0], values[-1], values.mean(axis=0), excess.max(axis=0)]
