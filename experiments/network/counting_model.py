"""A LeNet that records on its host how many samples it was trained on."""

from pathlib import Path

import torch
from torch import nn

from fed_app.models.lenet import LeNet

# Each host of `namespaces.Network` has its own /tmp.
BATCH_SIZES_PATH = Path("/tmp/batch_sizes.txt")


def build_model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Return a LeNet that appends the size of each training batch to `BATCH_SIZES_PATH`."""
    model = nn.Sequential(LeNet(input_shape, num_classes))
    model.register_forward_pre_hook(_record_batch_size)
    return model


def _record_batch_size(model: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
    if model.training:
        with BATCH_SIZES_PATH.open("a") as file:
            print(len(arguments[0]), file=file)
