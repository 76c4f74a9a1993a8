"""Whether an update grows or shrinks the global weights."""

import numpy as np

from ....arrays import Floats, divide_or_zero
from .signal import RoundContext, Signal


class WeightGrowth(Signal):
    """cos(Δ_l, W_l) for a weight matrix W_l: the mean over all matrices, the first and the last.

    Fitting correct labels raises the model's confidence and grows the weights. Fitting wrong labels
    shrinks them.
    """

    code = "weights_shrunk"
    responds_to_adversarial_training = True
    statistics = ("mean_growth", "first_layer_growth", "last_layer_growth")

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        updates, cosines = context.updates, []
        for layer in context.matrices:
            weights = updates.get_global_layer(layer)
            products, squares = np.zeros((2, len(updates)))
            for columns, block in updates.iterate_blocks(layer):
                products += np.vecdot(block, weights[columns])
                squares += np.vecdot(block, block)
            cosines.append(divide_or_zero(products, np.sqrt(squares * np.vdot(weights, weights))))
        return [np.mean(cosines, axis=0), cosines[0], cosines[-1]]
