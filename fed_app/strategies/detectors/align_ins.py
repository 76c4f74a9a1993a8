"""AlignIns (Xu et al., CVPR 2025)."""

import numpy as np

from ..arrays import Floats, divide_or_zero
from ..geometry import compute_inner_products
from ..updates import Updates
from ..verdict import format_reason, join_reasons
from .detector import Detection, Detector


class AlignInsDetector(Detector):
    """Accepts the clients whose two alignment scores are both near the round's median.

    The direction score is cos(Δᵢ, global model). The sign score is the fraction of the largest
    coordinates of Δᵢ whose sign is sign(Σⱼ sign Δⱼ). A score x is an outlier if z = |x − median| /
    standard deviation reaches its threshold. Assumes f < n/2. The reported score is the larger z.
    """

    def __init__(
        self,
        *,
        top_fraction: float = 0.3,
        direction_threshold: float = 1.0,
        sign_threshold: float = 1.0,
    ) -> None:
        if not 0 < top_fraction <= 1:
            raise ValueError(f"top_fraction must be above 0 and at most 1, not {top_fraction}")
        if not (direction_threshold > 0 and sign_threshold > 0):
            raise ValueError(
                "direction_threshold and sign_threshold must be positive, "
                f"not {direction_threshold} and {sign_threshold}"
            )
        self.top_fraction = top_fraction
        self.direction_threshold = direction_threshold
        self.sign_threshold = sign_threshold

    def detect(self, updates: Updates) -> Detection:
        if len(updates) < 3:
            return Detection.from_too_few_updates(updates)
        direction_scores = _compute_z_scores(compute_global_cosines(updates))
        sign_scores = _compute_z_scores(compute_sign_agreements(updates, self.top_fraction))
        tests = [
            ("direction_outlier", direction_scores, self.direction_threshold),
            ("sign_outlier", sign_scores, self.sign_threshold),
        ]
        reasons = [
            join_reasons(
                [
                    format_reason(code, z_score=scores[row], threshold=threshold)
                    for code, scores, threshold in tests
                    if scores[row] >= threshold
                ]
            )
            for row in range(len(updates))
        ]
        return Detection.from_reasons(reasons, np.maximum(direction_scores, sign_scores))


def compute_global_cosines(updates: Updates) -> Floats:
    """Return each update's cosine with the global model, or 0 if either has norm 0."""
    base = [updates.get_global_layer(layer) for layer in updates.layers]
    base_norm = np.sqrt(sum(float(layer @ layer) for layer in base))
    products = compute_inner_products(updates, base)
    return divide_or_zero(products, updates.norms() * base_norm)


def compute_sign_agreements(updates: Updates, top_fraction: float) -> Floats:
    """Return the fraction of each update's largest coordinates that have the majority's sign."""
    majority = np.concatenate(
        [
            np.sign(np.sign(block).sum(axis=0)).astype(np.int8)
            for layer in updates.layers
            for _, block in updates.iterate_blocks(layer)
        ]
    )
    base = np.concatenate([updates.get_global_layer(layer) for layer in updates.layers])
    top_count = max(int(base.size * top_fraction), 1)
    agreements = np.empty(len(updates))
    update, scratch = np.empty_like(base), np.empty_like(base)
    for row, model in enumerate(updates.models):
        np.concatenate([model[layer] for layer in updates.layers], out=update)
        update -= base
        agrees = np.sign(update, out=scratch) == majority
        np.copyto(scratch, np.abs(update, out=update))
        scratch.partition(-top_count)
        is_above, is_tied = update > scratch[-top_count], update == scratch[-top_count]
        # Tied coordinates share the remaining ranks, so the score does not depend on their order.
        tie_weight = (top_count - np.count_nonzero(is_above)) / np.count_nonzero(is_tied)
        tied_count = tie_weight * np.count_nonzero(agrees & is_tied)
        agreements[row] = (np.count_nonzero(agrees & is_above) + tied_count) / top_count
    return agreements


def _compute_z_scores(values: Floats) -> Floats:
    return divide_or_zero(np.abs(values - np.median(values)), values.std(keepdims=True))
