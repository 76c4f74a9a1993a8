"""Extracts the logits or predictions from a PyTorch model's output."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fed_app.strategies.probe import Probe

# Autograd nodes of operations that do not change probability values.
_VALUE_PRESERVING_NODE = re.compile(r"View|Reshape|queeze|Select|Slice|Clamp|Copy|Clone|Alias")


def list_outputs(output: Any) -> list[Any]:
    """Return the items of a model's `output` that may be its logits or predictions."""
    if isinstance(output, Mapping):
        return [output["logits"]] if "logits" in output else list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def build_converter(output: Any, probe: Probe) -> Callable[[Any], Tensor]:
    """Return a function that converts model outputs to one column per class or regression target.

    `output` is an example output, which determines the conversion.
    """
    is_regression, expected_width = probe.task == "regression", probe.label_width
    widths = {
        index: max(tensor[0].numel(), 1 if is_regression else 2)
        for index, tensor in enumerate(list_outputs(output))
        if isinstance(tensor, Tensor) and tensor.ndim and tensor[0].squeeze().ndim <= 1
    }
    eligible_indices = [index for index, width in widths.items() if probe.accepts_width(width)]
    if not eligible_indices:
        shapes = [tuple(getattr(item, "shape", ())) for item in list_outputs(output)]
        raise ValueError(probe.describe_output_mismatch(f"shapes {shapes}"))
    index = min(eligible_indices, key=lambda index: widths[index] != expected_width)
    activation = _get_final_operation(list_outputs(output)[index])

    def convert_output(output: Any) -> Tensor:
        scores: Tensor = list_outputs(output)[index]
        scores = scores.reshape(len(scores), -1)
        if is_regression:
            return scores
        if activation.startswith("Sigmoid"):
            scores = scores.logit(eps=torch.finfo(scores.dtype).eps)
        elif activation.startswith("Softmax"):
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return torch.cat([-scores, scores], dim=1) / 2 if scores.shape[1] == 1 else scores

    return convert_output


def _get_final_operation(tensor: Tensor) -> str:
    """Return the name of the last autograd node that changed the values of `tensor`.

    The value range cannot identify a sigmoid or softmax, because logits may also lie in [0, 1].
    """
    node = tensor.grad_fn
    while node and _VALUE_PRESERVING_NODE.search(node.name()):
        node = node.next_functions[0][0]
    return node.name() if node else ""
