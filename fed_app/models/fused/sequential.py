"""Runs the stock layers of an `nn.Sequential` on compiled kernels during training on the CPU.

A container qualifies if it holds only unhooked `torch.nn` layers, among them a wide 3×3 convolution
that is followed by ReLU and 2×2 max-pooling. Numba is imported only for such a container.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[Tensor], Tensor]

# Two vectors of the widest instruction set, so that the choice is the same on every processor.
CHANNEL_MULTIPLE = 32
# With a smaller weight or more rows, PyTorch's matrix product is not limited by memory bandwidth.
MIN_LINEAR_WEIGHTS = 1 << 18
MAX_LINEAR_ROWS = 16


@contextmanager
def accelerate_sequentials(model: nn.Module, sgd_lr: float | None = None) -> Iterator[None]:
    """Replace `forward` of each qualifying container in `model`, inside the context.

    The results equal the stock layers' up to rounding, except that dropout draws other masks.
    Pass `sgd_lr` only if each backward pass is followed by a step of plain SGD at that rate: a
    large linear layer may then take its step in the backward pass, and get no gradient.
    """
    containers = [module for module in model.modules() if _is_supported_container(module)]
    for container in containers:
        # A parent module could call `container` twice, or use its weights elsewhere.
        steps = list(_build_steps(container, sgd_lr if container is model else None))
        container.forward = partial(_run_steps, container, steps)
    try:
        yield
    finally:
        for container in containers:
            del container.forward


def _is_supported_container(module: nn.Module) -> bool:
    if type(module) is not nn.Sequential or "forward" in vars(module):
        return False
    layers = list(module)
    return (
        any(_is_pooled_convolution(layers[index : index + 3]) for index in range(len(layers)))
        and all(map(_is_stock_layer, layers))
        and all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters())
    )


def _is_stock_layer(layer: nn.Module) -> bool:
    """Return whether `layer` runs only PyTorch's own code, which accepts any memory layout."""
    hooks = (
        layer._forward_hooks,
        layer._forward_pre_hooks,
        layer._backward_hooks,
        layer._backward_pre_hooks,
    )
    is_customized = any(hooks) or "forward" in vars(layer) or layer._modules
    return type(layer).__module__.startswith("torch.nn.modules.") and not is_customized


def _is_pooled_convolution(layers: Sequence[Any]) -> bool:
    """Return whether `layers` are a supported convolution, then ReLU and pooling in any order."""
    by_type = {type(layer): layer for layer in layers}
    if by_type.keys() != {nn.Conv2d, nn.ReLU, nn.MaxPool2d} or type(layers[0]) is not nn.Conv2d:
        return False
    convolution, pool = layers[0], by_type[nn.MaxPool2d]
    return (
        (convolution.kernel_size, convolution.groups) == ((3, 3), 1)
        and convolution.stride == convolution.dilation == (1, 1)
        and convolution.padding_mode == "zeros"
        and convolution.bias is not None
        and convolution.in_channels % CHANNEL_MULTIPLE == 0
        and convolution.out_channels % CHANNEL_MULTIPLE == 0
        and all(size in (2, (2, 2)) for size in (pool.kernel_size, pool.stride))
        and (pool.padding, pool.dilation) == (0, 1)
        and not (pool.ceil_mode or pool.return_indices)
    )


def _build_steps(container: Any, sgd_lr: float | None) -> Iterator[Step]:
    layers = list(container)
    use_counts = Counter(weight for layer in layers for weight in layer.parameters())
    while layers:
        if _is_pooled_convolution(layers[:3]):
            yield partial(_run_pooled_convolution, layers[:3])
            del layers[:3]
            continue
        layer = layers.pop(0)
        if type(layer) is nn.Linear and layer.bias is not None:
            needs_gradient = use_counts[layer.weight] > 1 or layer.weight._backward_hooks
            yield partial(_run_linear, layer, None if needs_gradient else sgd_lr)
        elif type(layer) is nn.Dropout and 0 < layer.p < 1:
            yield partial(_run_dropout, layer)
        else:
            yield layer


def _run_steps(container: Any, steps: Sequence[Step], inputs: Tensor) -> Tensor:
    if inputs.ndim != 4 or inputs.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        outputs: Tensor = nn.Sequential.forward(container, inputs)
        return outputs
    # Unlike `contiguous`, `to` also gives an image of one channel the channels-last strides.
    outputs = inputs.to(memory_format=torch.channels_last)
    for step in steps:
        outputs = step(outputs)
    return outputs.contiguous()  # The caller may use `view`.


def _run_pooled_convolution(layers: Sequence[Any], inputs: Tensor) -> Tensor:
    from fed_app.models.fused.operations import ConvReluPoolFunction

    convolution = layers[0]
    if inputs.ndim == 4 and inputs.numel() and inputs.shape[1] == convolution.in_channels:
        padding = convolution._reversed_padding_repeated_twice
        padded = functional.pad(inputs, padding) if any(padding) else inputs
        if min(padded.shape[2:]) >= 4:
            weights = convolution.weight, convolution.bias
            return cast(Tensor, ConvReluPoolFunction.apply(padded, *weights))
    for layer in layers:
        inputs = layer(inputs)
    return inputs


def _run_linear(layer: nn.Linear, sgd_lr: float | None, inputs: Tensor) -> Tensor:
    from fed_app.models.fused.operations import LinearFunction

    is_supported = (
        inputs.ndim == 2
        and 0 < len(inputs) <= MAX_LINEAR_ROWS
        and inputs.shape[1] == layer.weight.shape[1]
        and layer.weight.is_contiguous()
        and layer.weight.numel() >= MIN_LINEAR_WEIGHTS
        and inputs.shape[1] % CHANNEL_MULTIPLE == 0
    )
    if is_supported:
        return cast(Tensor, LinearFunction.apply(inputs, layer.weight, layer.bias, sgd_lr))
    return cast(Tensor, layer(inputs))


def _run_dropout(layer: nn.Dropout, inputs: Tensor) -> Tensor:
    from fed_app.models.fused.operations import apply_dropout

    return apply_dropout(inputs, layer.p) if layer.training else inputs
