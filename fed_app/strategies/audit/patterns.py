"""The kinds of pattern that the audit searches for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ..arrays import Array, Mask, divide_or_zero
from ..detectors.layer_ad.config import CONFIG as LAYER_AD_CONFIG
from .config import CONFIG

type PatternKind = Literal["sparse", "periodic", "dense"]


@dataclass(frozen=True, eq=False)
class Pattern:
    """Maps an input x to `scale` × x + `offset`, without moving a value beyond `low` or `high`.

    A sparse pattern has the scale 0 at the values that it sets. Other kinds have the scale 1.
    """

    scale: Array
    offset: Array
    low: Array
    high: Array

    def stamp_inputs(self, inputs: Array) -> Array:
        """Return a copy of the batch `inputs` with the pattern on every sample."""
        return self.stamp_with_mask(inputs)[0]

    def stamp_with_mask(self, inputs: Array) -> tuple[Array, Mask]:
        """Return `stamp_inputs(inputs)`, and a mask of the values that no bound has clipped."""
        unclipped = self.scale * inputs + self.offset
        stamped = unclipped.clip(np.minimum(self.low, inputs), np.maximum(self.high, inputs))
        return stamped.astype(inputs.dtype), stamped == unclipped


class PatternSet(ABC):
    """The patterns of one kind for the samples `inputs`, as the constraint set of a search."""

    kind: ClassVar[PatternKind]

    def __init__(self, inputs: Array) -> None:
        self._shape, self._size = inputs.shape[1:], inputs[0].size
        self._spread = float(np.sqrt(inputs.var(axis=0).sum()))
        self._range = float(np.ptp(inputs))

    @abstractmethod
    def select_pattern(self, gradient: Pattern, relaxation: float) -> tuple[Array, Array]:
        """Return the scales and offsets with the largest inner product with those of `gradient`.

        Each array has one flat row for each target. A `relaxation` of 1 allows more nonzero
        values than a pattern has, and 0 allows no more.
        """

    def round_pattern(self, pattern: Pattern) -> tuple[Array, Array]:
        """Return the scales and offsets in this set that are nearest to those of `pattern`."""
        return self.select_pattern(pattern, 0)


class SparsePatterns(PatternSet):
    """Set a few input values to their lower or upper bound, as a patch does."""

    kind = "sparse"

    def __init__(self, inputs: Array) -> None:
        super().__init__(inputs)
        self._count = max(round(LAYER_AD_CONFIG.trigger_share * self._size), CONFIG.min_sparse_size)

    def select_pattern(self, gradient: Pattern, relaxation: float) -> tuple[Array, Array]:
        growth = CONFIG.sparse_relaxation**relaxation
        values = np.where(gradient.offset > 0, gradient.high, gradient.low)
        gains = gradient.offset * values - gradient.scale
        # The opacity keeps a relaxed pattern's norm near that of the final one.
        mask = (_select_largest(gains, round(self._count * growth)) & (gains > 0)) / growth**0.5
        return 1 - mask, mask * values

    def round_pattern(self, pattern: Pattern) -> tuple[Array, Array]:
        opacities = 1 - pattern.scale
        is_high = 2 * pattern.offset > opacities * (pattern.low + pattern.high)
        mask = _select_largest(opacities, self._count) & (opacities > 0)
        return 1.0 - mask, mask * np.where(is_high, pattern.high, pattern.low)


class DensePatterns(PatternSet):
    """Add any small perturbation, as a blended image does."""

    kind = "dense"

    def select_pattern(self, gradient: Pattern, relaxation: float) -> tuple[Array, Array]:
        return _to_additive(gradient.offset, CONFIG.dense_radius * self._spread)


class PeriodicPatterns(PatternSet):
    """Add a few plane waves to an image or a signal."""

    kind = "periodic"

    def select_pattern(self, gradient: Pattern, relaxation: float) -> tuple[Array, Array]:
        offsets = gradient.offset
        axes = tuple(range(1, len(self._shape) + 1))
        spectra = np.fft.fftn(offsets.reshape(-1, *self._shape), axes=axes)
        magnitudes = np.abs(spectra).reshape(offsets.shape)
        magnitudes[:, 0] = 0
        # A real wave has two conjugate coefficients.
        wave_count = round(CONFIG.wave_count * CONFIG.periodic_relaxation**relaxation)
        mask = _select_largest(magnitudes, 2 * wave_count)
        waves = np.fft.ifftn(spectra * mask.reshape(spectra.shape), axes=axes).real
        radius = CONFIG.periodic_radius * self._range * np.sqrt(self._size)
        return _to_additive(waves.reshape(offsets.shape), radius)


def build_pattern_sets(inputs: Array) -> list[PatternSet]:
    """Return the kinds that apply to `inputs`. The columns of a table have no frequencies."""
    periodic = [PeriodicPatterns(inputs)] if inputs.ndim > 2 else []
    return [SparsePatterns(inputs), *periodic, DensePatterns(inputs)]


def _select_largest(values: Array, count: int) -> Mask:
    mask = np.zeros(values.shape, bool)
    np.put_along_axis(mask, np.argsort(-values, axis=-1)[..., :count], values=True, axis=-1)
    return mask


def _to_additive(directions: Array, radius: float) -> tuple[Array, Array]:
    norms = np.linalg.norm(directions, axis=-1, keepdims=True)
    return np.ones_like(directions), radius * divide_or_zero(directions, norms)
