"""Separates the input directions of a layer that clean samples use from those that they do not."""

import numpy as np

from .arrays import Array, divide_or_zero
from .layout import get_working_dtype
from .probe import Probe


class InputSpectrum:
    """The eigenvectors V and eigenvalues of Σ, the second moment of the rows of `inputs`."""

    def __init__(self, inputs: Array) -> None:
        self.width = inputs.shape[1]
        inputs = inputs.astype(get_working_dtype(inputs), copy=False)
        if not np.isfinite(np.vdot(inputs, inputs)):
            inputs = np.zeros_like(inputs)  # The model overflowed, and `eigh` would raise.
        if len(inputs) > self.width:
            variances, basis = np.linalg.eigh(inputs.T @ inputs)
        else:
            variances, left = np.linalg.eigh(inputs @ inputs.T)
            basis = inputs.T @ left
            basis = divide_or_zero(basis, np.linalg.norm(basis, axis=0)).astype(inputs.dtype)
        self.basis: Array = basis
        self._variances = variances.clip(0)

    def compute_gains(self, shrinkage: float) -> Array:
        """Return g with λ (Σ + λI)⁻¹ = I − V diag(g) Vᵀ, for λ = `shrinkage` × mean eigenvalue."""
        ridge = shrinkage * self._variances.sum() / self.width
        return divide_or_zero(self._variances, self._variances + ridge).astype(self.basis.dtype)

    def remove_used_directions(self, weights: Array, shrinkage: float) -> Array:
        """Return W λ (Σ + λI)⁻¹ for the flat matrix `weights`. It hardly acts on clean inputs."""
        matrix = weights.reshape(-1, self.width)
        used = (matrix @ self.basis * self.compute_gains(shrinkage)) @ self.basis.T
        remainder: Array = (matrix - used).ravel()
        return remainder


def compute_input_spectra(probe: Probe, arrays: list[Array]) -> dict[int, InputSpectrum]:
    """Return each layer's spectrum in the model `arrays`, or {} without layer inputs."""
    if not probe.compute_layer_inputs:
        return {}
    layer_inputs = probe.compute_layer_inputs(arrays, probe.inputs)
    return {layer: InputSpectrum(inputs) for layer, inputs in layer_inputs.items()}
