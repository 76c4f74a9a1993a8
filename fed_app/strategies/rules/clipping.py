"""Means of norm-clipped updates."""

from abc import abstractmethod

import numpy as np

from ..arrays import Floats, compute_lower_median, divide_or_zero
from ..updates import Updates
from .mean import MeanRule
from .rule import Combination

CLIPPED = "norm_clipped"


class ClippedMeanRule(MeanRule):
    """Σ pᵢ Δᵢ min(1, boundᵢ / ‖Δᵢ‖). Subclasses choose the bound. The score is the norm."""

    @abstractmethod
    def compute_bound(self, updates: Updates) -> Floats | float:
        """Return the maximum update norm, as a scalar or one value per client."""

    def compute_scales(self, updates: Updates) -> Floats:
        """Return each update's clipping factor, min(1, bound / norm)."""
        bound, norms = self.compute_bound(updates), updates.norms()
        return np.where(norms > bound, divide_or_zero(bound, norms), 1.0)

    def combine(self, updates: Updates) -> Combination:
        shares, scales = self.compute_shares(updates), self.compute_scales(updates)
        reasons = [CLIPPED if scale < 1 else "" for scale in scales]
        return Combination(
            updates.apply_weighted_sum(shares * scales), shares, updates.norms(), reasons
        )


class BoundedMeanRule(ClippedMeanRule):
    """LayerAD's rule: Σ pᵢ Δᵢ min(1, bᵢ / ‖Δᵢ‖), with bᵢ = `max_norm_ratio` × median ‖Δ‖ × √kᵢ.

    kᵢ = max(1, example count / median example count), since a larger shard has more training
    steps. Assumes that the median norm is that of an honest client.
    """

    def __init__(self, *, max_norm_ratio: float = 3.0) -> None:
        if not max_norm_ratio >= 1:
            raise ValueError(f"max_norm_ratio must be at least 1, not {max_norm_ratio}")
        super().__init__()
        self.max_norm_ratio = max_norm_ratio

    def compute_bound(self, updates: Updates) -> Floats:
        size = np.maximum(updates.weights / compute_lower_median(updates.weights), 1.0)
        confirmed = [updates.norm_factors.get(client, 1.0) for client in updates.clients]
        return (
            self.max_norm_ratio * compute_lower_median(updates.norms()) * np.sqrt(size) * confirmed
        )


class NormClipRule(ClippedMeanRule):
    """Σ pᵢ Δᵢ min(1, b / ‖Δᵢ‖), where b is `max_norm` or, by default, the median norm.

    Assumes that an attack needs a large norm (Sun et al., https://arxiv.org/abs/1911.07963).
    """

    def __init__(self, *, max_norm: float | None = None) -> None:
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be positive, not {max_norm}")
        super().__init__()
        self.max_norm = max_norm

    def compute_bound(self, updates: Updates) -> float:
        return self.max_norm or compute_lower_median(updates.norms())


class MedianClipRule(ClippedMeanRule):
    """(1/n) Σ Δᵢ min(1, S / ‖Δᵢ‖), where S is the lower median norm. Ignores example counts.

    With `includes_excluded`, S also counts the updates that the detector excluded.
    """

    def __init__(self, *, includes_excluded: bool = False) -> None:
        super().__init__(by_examples=False)
        self.includes_excluded = includes_excluded

    def compute_bound(self, updates: Updates) -> float:
        rows = (updates.source or updates) if self.includes_excluded else updates
        return compute_lower_median(rows.norms())
