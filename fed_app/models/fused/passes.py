"""Per-layer forward passes that store the state for their backward passes.

The kernels have no bounds checks, so each pass validates its input shapes.
"""

from typing import Protocol

import numpy as np

from fed_app.models.fused import convolution, dense
from fed_app.models.fused.compiling import LANES
from fed_app.models.fused.packing import Floats, pad_and_scale_images, unpack_blocks


class LayerPass(Protocol):
    """One layer's pass. Inputs, outputs and gradients use the block layout of `pack_rows`."""

    has_weights: bool
    output: Floats

    def set_output_gradient(self, gradient: Floats) -> None:
        """Store the output's `gradient`, which may be modified in place."""

    def compute_input_gradient(self) -> Floats:
        """Return the gradient with respect to the input."""

    def compute_weight_gradients(self) -> tuple[Floats, ...]:
        """Return the gradient with respect to each parameter."""


class NormalizePass:
    """Maps [0, 1] to [-1, 1]."""

    has_weights = False

    def __init__(self, blocks: Floats) -> None:
        self.output = blocks * 2 - 1

    def set_output_gradient(self, gradient: Floats) -> None:
        self.gradient = gradient

    def compute_input_gradient(self) -> Floats:
        return self.gradient * 2

    def compute_weight_gradients(self) -> tuple[Floats, ...]:
        return ()


class PadNormalizePass:
    """Pads images with zeros, then multiplies by `scale` and adds `shift`."""

    has_weights = False

    def __init__(
        self, padding: tuple[int, int, int, int], scale: float, shift: float, images: Floats
    ) -> None:
        self.left, right, self.top, bottom = padding
        self.scale = scale
        _, _, self.height, self.width, _ = images.shape
        size = self.top + self.height + bottom, self.left + self.width + right
        self.output = pad_and_scale_images(images, self.top, self.left, *size, scale, shift)

    def set_output_gradient(self, gradient: Floats) -> None:
        self.gradient = gradient

    def compute_input_gradient(self) -> Floats:
        return pad_and_scale_images(
            self.gradient, -self.top, -self.left, self.height, self.width, self.scale, 0.0
        )

    def compute_weight_gradients(self) -> tuple[Floats, ...]:
        return ()


class ConvolutionPass:
    """A 3×3 convolution, ReLU and 2×2 max-pooling."""

    has_weights = True

    def __init__(self, weight: Floats, bias: Floats, images: Floats) -> None:
        if images.ndim != 5 or images.shape[1] != weight.shape[1] or min(images.shape[2:4]) < 4:
            raise ValueError(
                f"Expected {weight.shape[1]} channels of at least 4×4, not {images.shape[1:-1]}"
            )
        blocks, _, height, width, _ = images.shape
        self.images, self.weight = images, np.ascontiguousarray(weight)
        self.masks = np.empty((blocks, len(weight), height // 2 - 1, width // 2 - 1, 3), np.uint16)
        self.output = convolution.compute_output(images, self.weight, bias, self.masks)

    def set_output_gradient(self, gradient: Floats) -> None:
        self.gradient = gradient

    def compute_input_gradient(self) -> Floats:
        _, _, height, width, _ = self.images.shape
        return convolution.compute_input_gradient(
            self.gradient, self.weight, self.masks, height, width
        )

    def compute_weight_gradients(self) -> tuple[Floats, ...]:
        return convolution.compute_weight_gradients(self.gradient, self.images, self.masks)


class DensePass:
    """A dense layer on flattened samples, with or without ReLU."""

    has_weights = True

    def __init__(self, weight: Floats, bias: Floats, relu: bool, blocks: Floats) -> None:
        self.shape, self.weight, self.relu = blocks.shape, weight, relu
        self.inputs = blocks.reshape(len(blocks), -1, LANES)
        if self.inputs.shape[1] != weight.shape[1]:
            raise ValueError(f"Expected {weight.shape[1]} features, not {self.inputs.shape[1]}")
        self.output = dense.compute_output(self.inputs, weight, bias, relu)

    def set_output_gradient(self, gradient: Floats) -> None:
        if self.relu:
            dense.backpropagate_relu(gradient, self.output)
        self.gradient = gradient

    def compute_input_gradient(self) -> Floats:
        return dense.compute_input_gradient(self.gradient, self.weight).reshape(self.shape)

    def compute_weight_gradients(self) -> tuple[Floats, ...]:
        # The weight gradient reduces over samples, so vectorize over input features instead.
        outputs, inputs = self.weight.shape
        rows = unpack_blocks(self.inputs)
        vectors = rows.reshape(len(rows), -1, LANES).swapaxes(0, 1)
        weight = dense.allocate_blocks(outputs, len(vectors))
        dense.multiply_matrices(
            vectors, unpack_blocks(self.gradient)[:, :outputs], weight.swapaxes(0, 1)
        )
        trimmed = np.ascontiguousarray(weight.reshape(outputs, -1)[:, :inputs])
        return trimmed, dense.compute_bias_gradient(self.gradient)
