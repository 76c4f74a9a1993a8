"""The input shape check and the memory format of the convolutional models."""

import torch
from torch import nn

from fed_app.errors import FedwardError


def require_image_shape(input_shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return `(channels, height, width)`, or raise if `input_shape` is not an image's."""
    if len(input_shape) != 3:
        raise FedwardError(
            f"This model needs images, but the samples have shape {input_shape}. "
            "For feature rows, set model.name to 'mlp'."
        )
    return input_shape


def use_channels_last(model: nn.Module) -> None:
    """Convert `model` to channels-last, the fastest format for PyTorch's CPU convolutions.

    The weights determine the memory format, since a single-channel input's format is ambiguous.
    A model with a convolution for which that format is unsafe keeps its format.
    """
    if not any(map(_is_unsafe_in_channels_last, model.modules())):
        model.to(memory_format=torch.channels_last)


def _is_unsafe_in_channels_last(module: nn.Module) -> bool:
    # The CPU backward pass of a strided channels-last 1×1 convolution corrupts the heap if it has
    # fewer input channels than a SIMD register has floats (2 to 7 channels under AVX2).
    return (
        isinstance(module, nn.Conv2d)
        and module.kernel_size == (1, 1)
        and module.stride != (1, 1)
        and module.in_channels < (16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8)
    )
