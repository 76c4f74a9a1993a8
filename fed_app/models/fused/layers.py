"""Modules that run kernels for float32 on the CPU, and PyTorch operations otherwise."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.models.fused.chain import Layer, backpropagate_chain, run_chain
from fed_app.models.fused.passes import ConvolutionPass, DensePass, NormalizePass, PadNormalizePass
from fed_app.models.fused.pgd import ascend_cross_entropy


class FusedLayer(nn.Module):
    """A layer with equivalent PyTorch and compiled-kernel implementations."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _run_layers([self], inputs)

    def apply_torch_ops(self, inputs: Tensor) -> Tensor:
        """Apply the layer to `inputs` with PyTorch operations."""
        raise NotImplementedError

    def bind_kernels(self) -> Layer:
        """Return the layer's compiled forward pass, which sees in-place updates of the weights."""
        raise NotImplementedError

    def get_weights(self) -> tuple[Tensor, ...]:
        """Return the parameters, in the order of `LayerPass.compute_weight_gradients`."""
        return ()


class Normalize(FusedLayer):
    """Maps [0, 1] to [-1, 1]."""

    def apply_torch_ops(self, inputs: Tensor) -> Tensor:
        return inputs * 2 - 1

    def bind_kernels(self) -> Layer:
        return NormalizePass


class PadNormalize(FusedLayer):
    """Pads images with zeros, `(left, right, top, bottom)`, and returns (x − `mean`) / `std`."""

    def __init__(self, padding: tuple[int, int, int, int], mean: float, std: float) -> None:
        super().__init__()
        self.padding, self.scale, self.shift = padding, 1 / std, -mean / std

    def apply_torch_ops(self, inputs: Tensor) -> Tensor:
        return functional.pad(inputs, self.padding) * self.scale + self.shift

    def bind_kernels(self) -> Layer:
        return partial(PadNormalizePass, self.padding, self.scale, self.shift)


class ConvReluPool(FusedLayer, nn.Conv2d):
    """A 3×3 convolution without padding, ReLU and 2×2 max-pooling, with `nn.Conv2d`'s state."""

    bias: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3)

    def apply_torch_ops(self, inputs: Tensor) -> Tensor:
        return functional.max_pool2d(functional.conv2d(inputs, self.weight, self.bias), 2).relu()

    def bind_kernels(self) -> Layer:
        return partial(ConvolutionPass, self.weight.detach().numpy(), self.bias.detach().numpy())

    def get_weights(self) -> tuple[Tensor, ...]:
        return self.weight, self.bias


class Dense(FusedLayer, nn.Linear):
    """Flattening, a linear map and optionally ReLU, with `nn.Linear`'s state."""

    def __init__(self, in_features: int, out_features: int, *, relu: bool) -> None:
        super().__init__(in_features, out_features)
        self.relu = relu

    def apply_torch_ops(self, inputs: Tensor) -> Tensor:
        outputs = functional.linear(inputs.flatten(1), self.weight, self.bias)
        return outputs.relu() if self.relu else outputs

    def bind_kernels(self) -> Layer:
        return partial(
            DensePass, self.weight.detach().numpy(), self.bias.detach().numpy(), self.relu
        )

    def get_weights(self) -> tuple[Tensor, ...]:
        return self.weight, self.bias


class FusedSequential(nn.Module):
    """Runs its layers as one autograd operation, so per-layer hooks are not called."""

    def __init__(self, **layers: FusedLayer) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, inputs: Tensor) -> Tensor:
        return _run_layers(self._layers, inputs)

    def get_cross_entropy_fast_path(
        self, inputs: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return `backpropagate_chain` if it supports `inputs`, or None to use autograd."""
        if not self._can_bypass_forward(inputs):
            return None
        layers, weights = _build_chain(self._layers)
        if any(weight._backward_hooks for weight in weights):
            return None
        return partial(backpropagate_chain, layers, weights)

    def get_pgd_fast_path(self, inputs: Tensor) -> Callable[..., Tensor] | None:
        """Return `ascend_cross_entropy` if it supports `inputs`, or None to use autograd."""
        if not self._can_bypass_forward(inputs):
            return None
        return partial(ascend_cross_entropy, _build_chain(self._layers)[0])

    def _can_bypass_forward(self, inputs: Tensor) -> bool:
        overrides_forward = type(self).forward is not FusedSequential.forward
        has_hooks = self._forward_hooks or self._forward_pre_hooks
        return not (overrides_forward or has_hooks) and _is_kernel_input(inputs)

    @property
    def _layers(self) -> list[FusedLayer]:
        return list(self._modules.values())  # type: ignore[arg-type]


def _is_kernel_input(inputs: Tensor) -> bool:
    # A `TorchFunctionMode` must see the PyTorch operations.
    is_observed = torch.overrides.has_torch_function_unary(inputs)
    return (
        inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0 and not is_observed
    )


def _build_chain(layers: Sequence[FusedLayer]) -> tuple[list[Layer], list[Tensor]]:
    weights = [weight for layer in layers for weight in layer.get_weights()]
    return [layer.bind_kernels() for layer in layers], weights


def _run_layers(layers: Sequence[FusedLayer], inputs: Tensor) -> Tensor:
    if _is_kernel_input(inputs):
        return run_chain(*_build_chain(layers), inputs)
    for layer in layers:
        inputs = layer.apply_torch_ops(inputs)
    return inputs
