"""The public import path of `torch_probe`, which attacks import from a lower layer."""

from fed_app.probing import torch_probe

__all__ = ["torch_probe"]
