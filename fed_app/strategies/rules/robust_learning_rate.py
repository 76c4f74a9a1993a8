"""The robust learning rate (Ozdayi et al., AAAI 2021)."""

import math

import numpy as np

from ..updates import Updates
from .mean import MeanRule
from .rule import Combination, TooFewRepliesError


class RobustLearningRateRule(MeanRule):
    """Σ pᵢ Δᵢ, negated in each coordinate j where |Σ sign Δᵢ[j]| < θ. Excludes no client.

    θ is `threshold`. Assumes f < θ, and that honest clients agree on the coordinates of the main
    task but not on those of a backdoor.
    """

    def __init__(self, *, threshold: int | None = None) -> None:
        if threshold is not None and not (isinstance(threshold, int) and threshold >= 0):
            raise ValueError(f"threshold must be an integer of at least 0, not {threshold!r}")
        super().__init__()
        self.threshold = threshold

    def check_client_count(self, clients: int) -> None:
        # With fewer clients than `threshold`, every coordinate would be negated.
        if self.threshold and clients < self.threshold:
            raise TooFewRepliesError(
                f"threshold={self.threshold} needs at least that many clients, not {clients}",
                option="threshold",
            )

    def combine(self, updates: Updates) -> Combination:
        count, threshold = len(updates), self.threshold
        self.check_client_count(count)
        if threshold is None:
            # The published values are 4 of 10 clients and 8 of 20 to 40.
            threshold = math.ceil(np.clip(8, count / 5, 2 * count / 5))
        shares, layers = self.compute_shares(updates), []
        for layer in updates.layers:
            values = updates.get_global_layer(layer).copy()
            factors = shares.astype(values.dtype)
            for columns, block in updates.iterate_blocks(layer):
                mean = factors @ block
                margins = np.abs(np.sign(block).sum(axis=0))
                values[columns] += np.copysign(1, margins - threshold) * mean
            layers.append(values)
        return Combination(layers, shares)
