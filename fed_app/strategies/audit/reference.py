"""Builds a model that behaves like the audited one on clean samples, but has no backdoor."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..arrays import Array
from ..descent import BATCH_SIZE, GradientDescent, to_training_targets
from ..probe import Backward, Predictor, Probe
from ..probe_samples import Inputs
from ..whitening import InputSpectrum, compute_input_spectra
from .config import CONFIG


def build_reference_loader(
    probe: Probe, arrays: list[Array], outputs: Array, rng: np.random.Generator
) -> Callable[[], Predictor]:
    """Return a loader of the reference for the model `arrays`, which has `outputs` on `probe`.

    Without layer inputs or weight gradients, that is the model itself on projected inputs.
    """
    if probe.compute_weight_gradients and (spectra := compute_input_spectra(probe, arrays)):
        reference = list(arrays)
        for layer, spectrum in spectra.items():
            reference[layer] = _keep_used_directions(spectrum, arrays[layer])
        _refit_model(probe, reference, to_training_targets(probe, outputs), rng)
        return partial(probe.load_model, reference)
    return _build_projected_loader(probe, arrays)


def _keep_used_directions(spectrum: InputSpectrum, values: Array) -> Array:
    unused = spectrum.remove_used_directions(values, CONFIG.shrinkage).reshape(values.shape)
    used: Array = values - unused.astype(values.dtype)
    return used


def _refit_model(
    probe: Probe, model: list[Array], targets: Array, rng: np.random.Generator
) -> None:
    """Train `model` on `targets`. Clean gradients have little in the removed directions."""
    assert isinstance(probe.inputs, np.ndarray)
    assert probe.compute_weight_gradients is not None
    descent = GradientDescent(model)
    for remaining in np.linspace(1, 0, CONFIG.refit_step_count, endpoint=False).tolist():
        rows = rng.integers(len(targets), size=BATCH_SIZE)
        gradients = probe.compute_weight_gradients(model, probe.inputs[rows], targets[rows])
        descent.apply_gradients(gradients, CONFIG.refit_learning_rate * min(2 * remaining, 1))


def _build_projected_loader(probe: Probe, arrays: list[Array]) -> Callable[[], Predictor]:
    assert isinstance(probe.inputs, np.ndarray)
    mean = probe.inputs.mean(axis=0)
    spectrum = InputSpectrum((probe.inputs - mean).reshape(len(probe.inputs), -1))

    def predict_projected(model: Predictor, batch: Inputs) -> tuple[Array, Backward]:
        assert isinstance(batch, np.ndarray)
        outputs, backward = model(mean + _keep_used_directions(spectrum, batch - mean))
        assert backward is not None
        return outputs, lambda gradient: _keep_used_directions(spectrum, backward(gradient))

    return lambda: partial(predict_projected, probe.load_model(arrays))
