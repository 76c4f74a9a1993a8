"""Identifies the weight matrix with one row or column per class."""

import re
from typing import Literal, NamedTuple

from .layout import Layout

type OutputLayerOption = str | int | Literal[False] | None
"""The output layer's name or index, False if the model has none, or None to infer the layer."""

_ADAPTER_NAME = re.compile(r"lora_")
_HEAD_NAME = re.compile(r"(^|[./])(classifier|score|lm_head|logits)[./]")
_WEIGHT_SUFFIX = re.compile(r"(weight|kernel)(?=(:\d+)?$)")


class OutputLayer(NamedTuple):
    """The output layer's weight matrix."""

    array_index: int
    class_axis: int  # 0 in PyTorch and scikit-learn's linear models, otherwise -1.


def find_output_layer(
    layout: Layout, option: OutputLayerOption = None, class_count: int | None = None
) -> OutputLayer | None:
    """Return the trained output layer, or None if it is missing or ambiguous.

    The candidate is the last matrix with a classification head's name, or else the last matrix. The
    class axis is inferred from its bias size or from `class_count`, the probe's output width. If
    the candidate does not match, the only matrix whose bias has `class_count` values is used.

    Raises `ValueError` if an explicit `option` is not a trained matrix with `class_count` outputs.
    """
    if option is False:
        return None
    if option is not None:
        return _resolve_option(layout, option, class_count)
    matrices = [
        index
        for index, array in enumerate(layout.arrays)
        if array.ndim > 1
        and not _ADAPTER_NAME.search(layout.names[index])
        and (index in layout.trained or (array.dtype.kind == "f" and index not in layout.exchanged))
    ]
    if not matrices:
        return None
    heads = [index for index in matrices if _HEAD_NAME.search(layout.names[index])]
    index = (heads or matrices)[-1]
    width = _find_bias_size(layout, index)
    if class_count and width not in (class_count, None, 1):
        matches = [other for other in matrices if _find_bias_size(layout, other) == class_count]
        if len(matches) != 1:
            return None
        index, width = matches[0], class_count
    shape = layout.arrays[index].shape
    # If `shape[-1]` equals the previous matrix's row count, the last axis is an input axis, such as
    # a LoRA rank.
    is_chained = index > 0 and layout.arrays[index - 1].shape[:-1] == shape[-1:]
    if not width and class_count in (shape[:1] if is_chained else (shape[0], shape[-1])):
        width = class_count
    if not width or index not in layout.trained or (len(shape) == 2 and 1 in shape):
        return None
    return OutputLayer(index, get_output_axis(layout, index, width))


def _resolve_option(layout: Layout, option: str | int, class_count: int | None) -> OutputLayer:
    indices = {
        key: index
        for index in layout.trained
        for key in (layout.names[index], index, index - len(layout.arrays))
        if layout.arrays[index].ndim > 1
    }
    if option not in indices:
        raise ValueError(
            f"output_layer={option!r} is not the name or index of a trained weight matrix"
        )
    index = indices[option]
    shape = layout.arrays[index].shape
    if class_count == 2 and shape.count(1) == 1:
        class_count = 1  # A binary classifier can have a single logit.
    if class_count not in (None, shape[0], shape[-1]):
        raise ValueError(
            f"output_layer={option!r} has shape {shape}, but the probe has {class_count} outputs"
        )
    width = class_count or _find_bias_size(layout, index) or min(shape[0], shape[-1])
    return OutputLayer(index, get_output_axis(layout, index, width))


def get_output_axis(layout: Layout, index: int, width: int) -> int:
    """Return the axis of weight `index` that has its `width` outputs: 0 or -1."""
    shape = layout.arrays[index].shape
    is_square_kernel = shape[0] == shape[-1] and "kernel" in layout.names[index]
    return 0 if shape[0] == width and not is_square_kernel else -1


def _find_bias_size(layout: Layout, index: int) -> int | None:
    bias_index = find_bias_index(layout, index)
    return None if bias_index is None else layout.arrays[bias_index].size


def find_bias_index(layout: Layout, index: int) -> int | None:
    """Return the index of the bias of matrix `index`, found by name or else by array order."""
    arrays, name = layout.arrays, layout.names[index]
    ends = arrays[index].shape[0], arrays[index].shape[-1]
    if _WEIGHT_SUFFIX.search(name):
        bias_name = _WEIGHT_SUFFIX.sub("bias", name)
        candidates = [layout.names.index(bias_name)] if bias_name in layout.names else []
    elif any(array.ndim > 1 for array in arrays[index + 1 :]):
        candidates = [index + 1]
    else:
        # scikit-learn's MLPs list all biases after the weights, with the output layer's bias last.
        candidates = list(range(len(arrays) - 1, index, -1))
        # Sorted keys, as in Flax, put each bias before its kernel.
        if not candidates and arrays[0].ndim == 1 and arrays[index - 1].size == min(ends):
            candidates = [index - 1]
    return next((i for i in candidates if arrays[i].ndim == 1 and arrays[i].size in ends), None)
