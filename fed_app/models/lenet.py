"""The LeNet of the backdoor experiments."""

from collections.abc import Sequence
from typing import Literal

from fed_app.errors import FedwardError
from fed_app.models.fused.layers import ConvReluPool, FusedSequential, PadNormalize
from fed_app.models.images import require_image_shape
from fed_app.models.initialization import initialize_weights
from fed_app.models.mlp import build_dense_layers
from fed_app.models.sizes import validate_sizes

MIN_IMAGE_SIZE = 32


class LeNet(FusedSequential):
    """Two 3×3 convolutions with `channels` outputs, then dense layers of `hidden_sizes`.

    Images smaller than 32×32 are zero-padded to that size. `initialization` is "he", or "pytorch"
    for the layers' default initialization. The first layer receives (input − `mean`) / `std`.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        channels: Sequence[int] = (6, 16),
        hidden_sizes: Sequence[int] = (120, 84),
        initialization: Literal["he", "pytorch"] = "he",
        mean: float = 0.5,
        std: float = 0.5,
    ) -> None:
        if not (type(mean) in (int, float) and 0 <= mean <= 1):
            raise FedwardError(f"model.options: mean must be a number from 0 to 1, not {mean!r}.")
        if not (type(std) in (int, float) and 0 < std <= 1):
            raise FedwardError(
                f"model.options: std must be a number above 0 and at most 1, not {std!r}."
            )
        if initialization not in ("he", "pytorch"):
            raise FedwardError(
                f"model.options: initialization must be 'he' or 'pytorch', not {initialization!r}."
            )
        validate_sizes("channels", channels)
        if len(channels) != 2:
            raise FedwardError(f"model.options: channels must have 2 entries, not {channels!r}.")
        in_channels, height, width = require_image_shape(input_shape)
        rows, columns = max(MIN_IMAGE_SIZE - height, 0), max(MIN_IMAGE_SIZE - width, 0)
        height, width = (((side - 2) // 2 - 2) // 2 for side in (height + rows, width + columns))
        padding = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
        super().__init__(
            frame=PadNormalize(padding, mean, std),
            conv1=ConvReluPool(in_channels, channels[0]),
            conv2=ConvReluPool(channels[0], channels[1]),
            **build_dense_layers(channels[1] * height * width, hidden_sizes, num_classes),
        )
        if initialization == "he":
            initialize_weights(self)
