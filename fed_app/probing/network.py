"""Runs a PyTorch model on NumPy batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fed_app.strategies.arrays import Array
from fed_app.strategies.probe import Backward, Probe
from fed_app.strategies.probe_samples import Inputs, count_samples, select_samples

from .outputs import build_converter, list_outputs

# The batch size limits the activation memory of a forward pass without gradients.
_BATCH_SIZE = 64
_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "classification": nn.functional.cross_entropy,
    "regression": nn.functional.mse_loss,
}


class TorchNetwork:
    """Wraps `model` as a `Network` and freezes its parameters.

    The constructor runs a forward pass on two samples of `probe`.
    """

    def __init__(self, model: nn.Module, probe: Probe) -> None:
        self._model = model
        self._compute_loss = _LOSSES[probe.task]
        self._reference = next(
            tensor for tensor in model.state_dict().values() if tensor.is_floating_point()
        )
        batch = select_samples(probe.inputs, slice(2))
        with torch.enable_grad():
            self._set_requires_grad(False)
            output = self._run_trial(batch)
            self._is_differentiable = probe.supports_triggers and any(
                getattr(item, "requires_grad", False) for item in list_outputs(output)
            )
            if not self._is_differentiable:
                # A final sigmoid or softmax is identified by its autograd node.
                self._set_requires_grad(True)
                output = self._run_trial(batch)
                self._set_requires_grad(False)
            self._convert_output = build_converter(output, probe)

    def __call__(self, batch: Inputs) -> tuple[Array, Backward | None]:
        """Return the outputs for `batch`, and the backward function or None."""
        if isinstance(batch, Mapping) or not self._is_differentiable:
            return self.compute_outputs(batch), None
        with torch.enable_grad():
            samples = torch.from_numpy(batch).to(self._reference.device).requires_grad_()
            output = self._model(samples.to(self._reference.dtype))
            logits = self._convert_output(output).to(samples.dtype)

        def compute_input_gradient(gradient: Array) -> Array:
            logit_gradient = torch.from_numpy(gradient).to(logits.device)
            return torch.autograd.grad(logits, samples, logit_gradient)[0].numpy(force=True)

        return logits.numpy(force=True), compute_input_gradient if logits.requires_grad else None

    @torch.no_grad()
    def compute_outputs(self, inputs: Inputs) -> Array:
        """Return the outputs for `inputs`, without gradients."""
        sample_count = count_samples(inputs)
        # Near-equal batch sizes avoid a batch of size 1, whose axis `squeeze()` would remove.
        batches = np.array_split(np.arange(sample_count), -(-sample_count // _BATCH_SIZE))
        outputs = [self._run_model(select_samples(inputs, indices)) for indices in batches]
        return torch.cat(list(map(self._convert_output, outputs))).double().numpy(force=True)

    @torch.enable_grad()
    def compute_weight_gradients(
        self, addresses: Sequence[int], batch: Array, targets: Array
    ) -> dict[int, Array]:
        """Return the mean loss's gradient for each parameter, by its index in `addresses`."""
        parameters = {p.data_ptr(): p for p in self._model.parameters() if p.is_floating_point()}
        indices = [index for index, address in enumerate(addresses) if address in parameters]
        weights = [parameters[addresses[index]].requires_grad_() for index in indices]
        try:
            outputs = self._convert_output(self._model(self._to_tensor(batch)))
            loss = self._compute_loss(outputs, self._to_tensor(targets))
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        finally:
            self._set_requires_grad(False)
        return {i: g.float().numpy(force=True) for i, g in zip(indices, gradients, strict=True)}

    def _run_model(self, batch: Inputs) -> Any:
        if isinstance(batch, Mapping):
            return self._model(**{name: self._to_tensor(array) for name, array in batch.items()})
        tensor = self._to_tensor(batch)
        return self._model(
            tensor.requires_grad_(tensor.is_floating_point() and torch.is_grad_enabled())
        )

    def _run_trial(self, batch: Inputs) -> Any:
        try:
            return self._run_model(batch)
        except Exception as error:  # A user's model can raise any exception type.
            arrays = batch if isinstance(batch, Mapping) else {"inputs": batch}
            description = ", ".join(
                f"{name} of shape {array.shape} and dtype {array.dtype}"
                for name, array in arrays.items()
            )
            raise ValueError(f"the model failed on a batch with {description}: {error}") from error

    def _to_tensor(self, array: Array) -> Tensor:
        dtype = self._reference.dtype if array.dtype.kind == "f" else None
        return torch.tensor(array, dtype=dtype, device=self._reference.device)

    def _set_requires_grad(self, requires_grad: bool) -> None:
        for parameter in self._model.parameters():
            parameter.requires_grad = requires_grad and parameter.is_floating_point()
