"""Resolves `train.precision`."""

from typing import Literal

import torch
from torch import nn

from fed_app.models.building import has_wide_convolution

Precision = Literal["auto", "float32", "bfloat16"]


def uses_bfloat16(precision: Precision, model: nn.Module, device: torch.device) -> bool:
    """Return whether to train `model` in bfloat16 for the given `precision`.

    `auto` requires a convolution of `MIN_CONVOLUTION_WEIGHTS` weights and native bfloat16 on
    `device`. No timing is involved, so the result is the same in every worker.
    """
    if precision != "auto":
        return precision == "bfloat16"
    return has_bfloat16_units(device) and has_wide_convolution(model)


def has_bfloat16_units(device: torch.device) -> bool:
    """Return whether `device` runs bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()
