"""A multilayer perceptron for tabular features."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from fed_app.models.fused.layers import Dense, FusedSequential, Normalize
from fed_app.models.initialization import initialize_weights
from fed_app.models.sizes import validate_sizes


class MLP(FusedSequential):
    """Dense layers of `hidden_sizes` with ReLU, then the logits. Images are flattened.

    With an empty `hidden_sizes`, this is multinomial logistic regression.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        hidden_sizes: Sequence[int] = (256, 128),
    ) -> None:
        layers = build_dense_layers(prod(input_shape), hidden_sizes, num_classes)
        super().__init__(normalize=Normalize(), **layers)
        initialize_weights(self)


def build_dense_layers(
    feature_count: int, hidden_sizes: Sequence[int], num_classes: int
) -> dict[str, Dense]:
    """Return the layers `dense1`, `dense2` and so on, with ReLU after all but the last."""
    validate_sizes("hidden_sizes", hidden_sizes)
    shapes = pairwise([feature_count, *hidden_sizes, num_classes])
    return {
        f"dense{number}": Dense(*shape, relu=number <= len(hidden_sizes))
        for number, shape in enumerate(shapes, start=1)
    }
