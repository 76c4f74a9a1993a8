"""A `Probe` for PyTorch models."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fed_app.strategies.arrays import Array
from fed_app.strategies.probe import Network, Probe
from fed_app.strategies.probe_samples import Inputs, TaskName, convert_labels

from .layer_inputs import LayerInputRecorder
from .loader import ArrayLoader
from .network import TorchNetwork

__all__ = ["torch_probe"]


def torch_probe(
    model: nn.Module,
    inputs: ArrayLike | Mapping[str, ArrayLike],
    labels: ArrayLike,
    *,
    array_names: Sequence[str] | None = None,
    task: TaskName = "classification",
) -> Probe:
    """Build a `Probe` that loads arrays into one copy of `model`.

    Args:
        model: Returns logits, the probabilities of a final sigmoid or softmax, or regression
            predictions, alone or in a tuple or a dictionary. One column means two classes.
        inputs: Floats, integers such as token ids, or a dictionary for `model(**batch)`.
            Only a single float array gets input gradients.
        labels: Class indices, or regression targets in the units of the model's output.
        array_names: The keys of the exchanged arrays, in order, from `model.state_dict()` or
            `peft.get_peft_model_state_dict(model)`. Default: inferred, see `ArrayLoader`.
        task: "classification" or "regression".

    Raises:
        ValueError: `model` fails on `inputs`, its output does not match `labels`, or it lacks a
            key of `array_names`.
    """
    model = deepcopy(model).eval()

    def load_arrays(arrays: list[Array]) -> Network:
        loader.load_arrays(arrays)
        return network

    def compute_layer_inputs(arrays: list[Array], batch: Inputs) -> dict[int, Array]:
        loader.load_arrays(arrays)
        indices = {address: index for index, address in enumerate(loader.get_addresses(arrays))}
        with LayerInputRecorder(indices) as recorder:
            network.compute_outputs(batch)
        return {indices[address]: rows for address, rows in recorder.get_rows().items()}

    def compute_weight_gradients(
        arrays: list[Array], batch: Array, targets: Array
    ) -> dict[int, Array]:
        loader.load_arrays(arrays)
        return network.compute_weight_gradients(loader.get_addresses(arrays), batch, targets)

    probe = Probe(
        {name: _to_array(values) for name, values in inputs.items()}
        if isinstance(inputs, Mapping)
        else _to_array(inputs),
        convert_labels(_to_array(labels), task),
        load_arrays,
        task=task,
        set_model_names=lambda names: loader.set_model_names(names),
        compute_layer_inputs=compute_layer_inputs,
        compute_weight_gradients=compute_weight_gradients,
    )
    trainable_names = [name for name, value in model.named_parameters() if value.requires_grad]
    network = TorchNetwork(model, probe)
    # `ArrayLoader` needs the shapes of lazy modules and observers, set by the first forward pass.
    loader = ArrayLoader(model, trainable_names, array_names)
    return probe


def _to_array(values: ArrayLike) -> Array:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
