"""Maps the exchanged arrays to a PyTorch model's tensors."""

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
import torch
from torch import Tensor, nn

from fed_app.strategies.arrays import Array
from fed_app.strategies.replies.subset import match_unique_subsequence


class ArrayLoader:
    """Copies arrays into `model`. Tensors without an array keep their values.

    The first key list that matches the arrays' shapes determines the target tensors:

    1. The global model's array names, then `array_names`, then the whole `state_dict`.
    2. Without `array_names`: PEFT's adapter state, `trainable_names` or all parameters.
    3. Without `array_names`: the only subsequence of the `state_dict` with the arrays' shapes.
    """

    def __init__(
        self, model: nn.Module, trainable_names: Sequence[str], array_names: Sequence[str] | None
    ) -> None:
        state, adapter_state = model.state_dict(), _get_adapter_state(model)
        self._tensors: dict[str, Tensor] = adapter_state | state
        self._state_names = list(state)
        self._buffer_names = {name for name, _ in model.named_buffers()}
        parameter_names = [name for name, _ in model.named_parameters()]
        self._subsets = [list(adapter_state), list(trainable_names), parameter_names]
        self._array_names = None if array_names is None else list(array_names)
        self._model_names: list[str] | None = None
        self._loaded_arrays: dict[int, Array] = {}  # The key is the tensor's memory address.
        for name in self._array_names or ():
            if name not in self._tensors:
                matches = get_close_matches(name, self._tensors, n=1)
                suggestion = f". Did you mean {matches[0]!r}?" if matches else ""
                raise ValueError(f"array_names has {name!r}, which the model lacks{suggestion}")

    def set_model_names(self, names: Sequence[str]) -> None:
        """Map arrays to tensors by `names` if every name is a key of the model."""
        self._model_names = list(names) if self._tensors.keys() >= set(names) else None

    def load_arrays(self, arrays: Sequence[Array]) -> None:
        """Copy `arrays` into the model, skipping already loaded arrays such as frozen weights."""
        for name, array in zip(self._resolve_names(arrays), arrays, strict=True):
            tensor = self._tensors[name]
            address = tensor.data_ptr()
            # A forward pass can change a buffer, so buffers are always copied.
            previous = None if name in self._buffer_names else self._loaded_arrays.get(address)
            if array.size and not _is_same_view(array, previous):
                values = torch.tensor(array)
                tensor.copy_(values.reshape(()) if array.size == 1 else values)
                self._loaded_arrays[address] = array

    def get_addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Return the memory address of the tensor that each of `arrays` is loaded into."""
        return [self._tensors[name].data_ptr() for name in self._resolve_names(arrays)]

    def _resolve_names(self, arrays: Sequence[Array]) -> list[str]:
        declared = [names for names in (self._model_names, self._array_names) if names is not None]
        for names in (*declared, self._state_names):
            if not self._describe_mismatch(names, arrays):
                return names
        if declared:
            raise ValueError(self._describe_mismatch(declared[0], arrays))
        matches = {
            tuple(self._tensors[name].data_ptr() for name in names): names
            for names in self._subsets
            if not self._describe_mismatch(names, arrays)
        }
        if len(matches) == 1:
            return matches.popitem()[1]
        shapes = [tuple(self._tensors[name].shape) for name in self._state_names]
        if indices := match_unique_subsequence([array.shape for array in arrays], shapes):
            return [self._state_names[index] for index in indices]
        raise ValueError(
            f"{self._describe_mismatch(self._state_names, arrays)}, and the arrays match no unique "
            "subset of the state_dict; if clients return a subset, list its keys in array_names"
        )

    def _describe_mismatch(self, names: Sequence[str], arrays: Sequence[Array]) -> str:
        """Return an error message if `arrays` do not match the tensors `names`, otherwise ""."""
        if len(names) != len(arrays):
            return f"got {len(arrays)} arrays, but torch_probe expects {len(names)}"
        for name, array in zip(names, arrays, strict=True):
            tensor = self._tensors[name]
            # A quantization observer has at most one value before its first forward pass.
            is_scalar = array.size <= 1 and (name in self._buffer_names or tensor.numel() == 1)
            if array.shape != tensor.shape and not is_scalar:
                return f"got shape {array.shape} for {name}, which has shape {tuple(tensor.shape)}"
        return ""


def _get_adapter_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's own tensors under PEFT's keys, or {} if it has no adapters."""
    for module in model.modules():
        if hasattr(module, "peft_config"):
            from peft import get_peft_model_state_dict

            # The default for save_embedding_layers queries the Hugging Face Hub.
            return dict(get_peft_model_state_dict(module, save_embedding_layers=False))
    return {}


def _is_same_view(array: Array, other: Array | None) -> bool:
    """Return whether `array` and `other` are views of the same immutable bytes."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return (
        other is not None
        and isinstance(owner, bytes)
        and array.__array_interface__ == other.__array_interface__
    )
