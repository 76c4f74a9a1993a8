"""Records the inputs of a PyTorch model's dense and convolutional layers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fed_app.strategies.arrays import Array

# The most rows recorded per layer and batch. It bounds the cost of a covariance.
MAX_ROW_COUNT = 256


class LayerInputRecorder(TorchFunctionMode):
    """Within its context, records the rows that each weight at `addresses` is multiplied with."""

    def __init__(self, addresses: Collection[int]) -> None:
        super().__init__()
        self._addresses = addresses
        self._rows: dict[int, list[Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_layer = func in (functional.linear, functional.conv2d) and len(args) > 1
        if is_layer and (address := args[1].data_ptr()) in self._addresses:
            inputs, weight = args[:2]
            if func is functional.linear:
                rows = inputs.reshape(-1, inputs.shape[-1])
                self._rows.setdefault(address, []).append(rows[_draw_indices(len(rows))])
            elif inputs.ndim == 4 and inputs.shape[1] == weight.shape[1]:
                self._rows.setdefault(address, []).append(_draw_patches(inputs, weight))
        return func(*args, **(kwargs or {}))

    def get_rows(self) -> dict[int, Array]:
        """Return a matrix of inputs, one per row, by the address of the layer's weight."""
        return {key: torch.cat(rows).float().numpy(force=True) for key, rows in self._rows.items()}


def _draw_indices(count: int) -> Tensor:
    rng = np.random.default_rng(0)
    return torch.from_numpy(rng.choice(count, min(count, MAX_ROW_COUNT), replace=False))


def _draw_patches(images: Tensor, weight: Tensor) -> Tensor:
    """Return flattened patches of `images` with the kernel size of `weight`."""
    height, width = weight.shape[2:]
    padded = functional.pad(images, (width // 2, width // 2, height // 2, height // 2))
    patches = padded.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 1, 4, 5)
    grid = patches.shape[:3]
    indices = np.unravel_index(_draw_indices(grid.numel()).numpy(), grid)
    return patches[tuple(map(torch.from_numpy, indices))].flatten(1)
