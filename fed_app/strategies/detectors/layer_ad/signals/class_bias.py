"""The concentration of the output layer's update on one class."""

import numpy as np

from ....arrays import Floats, divide_or_zero
from .signal import Requirement, RoundContext, Signal


class ClassBias(Signal):
    """With d_c the output layer's update for class c, over ‖Δ‖, and K classes:

    - `own_bias` = log(K ‖d_c‖² / Σ ‖d‖²) / log K, for the raised class with the largest ‖d_c‖;
    - `cluster_bias`: the same for the mean d of the client's side of the cut;
    - `cut_dominance`: the log ratio of the two largest ‖d_c − d'_c‖² between the sides, positive on
      the side that raises that class.

    Label skew biases each client toward another class. A backdoor biases all attackers toward one.
    """

    code = "class_bias"
    requirement = Requirement.OUTPUT_LAYER
    statistics = ("own_bias", "cluster_bias", "cut_dominance", "cut_alignment")
    uses_cut = True

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        directions, side = compute_class_directions(context), context.cut.side
        is_inside = np.array([side, ~side])
        weights = divide_or_zero(is_inside, is_inside.sum(axis=1, keepdims=True))
        means = np.tensordot(weights, directions, axes=1)
        difference = means[0] - means[1]
        energies = np.vecdot(difference, difference)
        runner_up, largest = np.sort(energies)[-2:]
        push = difference[energies.argmax()] * np.sign(difference[energies.argmax()].sum())
        dominance = np.log(largest / runner_up) if runner_up > 0 else 0.0
        is_raising = side == (difference[energies.argmax()].sum() > 0)
        alignment = divide_or_zero(directions[:, energies.argmax()] @ push, np.array(largest))
        return [
            _compute_bias(directions),
            _compute_bias(means)[(~side).astype(int)],
            np.where(is_raising, dominance, -dominance),
            alignment * dominance,
        ]


def compute_class_directions(context: RoundContext) -> Floats:
    """Return the output layer's updates over their norms, as client × class × feature."""
    assert context.output_layer is not None
    updates, (layer, class_axis) = context.updates, context.output_layer
    class_count = updates.layout.arrays[layer].shape[class_axis]
    weights, norms = updates.get_global_layer(layer), updates.norms()
    deltas = np.zeros((len(updates), weights.size))
    for row in np.flatnonzero(norms).tolist():
        np.divide(updates.models[row][layer] - weights, norms[row], out=deltas[row], dtype=float)
    if class_axis == 0:
        return deltas.reshape(len(updates), class_count, -1)
    return deltas.reshape(len(updates), -1, class_count).swapaxes(1, 2)


def _compute_bias(directions: Floats) -> Floats:
    energies = np.vecdot(directions, directions)
    shares = divide_or_zero(energies * (directions.sum(axis=2) > 0), energies.sum(axis=1)[:, None])
    class_count = shares.shape[1]
    bias: Floats = np.log(np.maximum(class_count * shares.max(axis=1), 1)) / np.log(class_count)
    return bias
