"""Random inputs, for defenses that evaluate models without samples of the task."""

from collections.abc import Mapping

import numpy as np

from .arrays import Array
from .probe_samples import Inputs


def sample_noise(template: Inputs, sample_count: int, random: np.random.Generator) -> Inputs:
    """Return uniform noise with the sample shape, dtype and value range of `template`."""
    if isinstance(template, Mapping):
        return {
            name: _sample_array(array, sample_count, random) for name, array in template.items()
        }
    return _sample_array(template, sample_count, random)


def _sample_array(template: Array, sample_count: int, random: np.random.Generator) -> Array:
    shape, low, high = (sample_count, *template.shape[1:]), template.min(), template.max()
    if template.dtype.kind != "f":
        return random.integers(int(low), int(high), shape, endpoint=True).astype(template.dtype)
    return np.asarray(low + (high - low) * random.random(shape, np.float32), template.dtype)
