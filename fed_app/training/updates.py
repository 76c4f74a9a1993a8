"""Reads, writes and constrains a model's update as one vector."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from fed_app.errors import FedwardError
from fed_app.training.job import UpdateConstraints


def find_trainable_layers(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Return each module's own trainable parameters by its name, in registration order."""
    layers: dict[str, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            layers.setdefault(name.rpartition(".")[0], []).append(weight)
    return layers


@contextmanager
def freeze_last_layers(model: nn.Module, count: int) -> Iterator[None]:
    """Exclude the last `count` trainable layers of `model` from training inside the context."""
    with ExitStack() as stack:
        if count:
            layers = list(find_trainable_layers(model).values())
            if count >= len(layers):
                raise FedwardError(
                    f"attack.frozen-layers = {count} must be less than the model's number of "
                    f"trainable layers, {len(layers)}."
                )
            for weight in chain.from_iterable(layers[-count:]):
                stack.callback(weight.requires_grad_(False).requires_grad_, True)
        yield


class UpdateView:
    """The trainable weights of `model`, relative to their values at construction."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.initial_vector = self._flatten_weights()

    def get_update(self) -> Tensor:
        """Return the current weights minus the initial weights."""
        return self._flatten_weights() - self.initial_vector

    @torch.no_grad()
    def set_update(self, update: Tensor) -> None:
        """Set the weights to the initial weights plus `update`."""
        parts = self.split_vector(self.initial_vector + update)
        for weight, values in zip(self.weights, parts, strict=True):
            weight.copy_(values)

    def split_vector(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` with the shapes of `weights`."""
        parts = vector.split([weight.numel() for weight in self.weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]

    def _flatten_weights(self) -> Tensor:
        return parameters_to_vector(weight.detach().contiguous() for weight in self.weights)


class ConstraintEnforcer:
    """Applies `constraints` to the weights of `view`, given the reference job's update."""

    def __init__(
        self, view: UpdateView, constraints: UpdateConstraints, reference_update: Tensor
    ) -> None:
        self._view = view
        self._constraints = constraints
        self._reference_update = reference_update

    def project_update(self) -> None:
        """Scale the update down if its norm exceeds `norm_limit` × the reference norm."""
        if self._constraints.norm_limit:
            update = self._view.get_update()
            max_norm = self._constraints.norm_limit * self._reference_update.norm()
            if update.norm() > max_norm:
                self._view.set_update(update * max_norm / update.norm())

    @contextmanager
    def constrain_gradients(self) -> Iterator[None]:
        """Apply `masked_fraction` and `proximal_weight` to gradients inside the context."""
        constraints, view = self._constraints, self._view
        with ExitStack() as hooks:
            if constraints.masked_fraction or constraints.proximal_weight:
                magnitudes = self._reference_update.abs()
                free_count = max(round(len(magnitudes) * (1 - constraints.masked_fraction)), 1)
                masks = view.split_vector(magnitudes <= magnitudes.kthvalue(free_count)[0])
                references = view.split_vector(view.initial_vector + self._reference_update)
                for weight, reference, mask in zip(view.weights, references, masks, strict=True):
                    hook = partial(self._adjust_gradient, weight, reference, mask)
                    hooks.enter_context(weight.register_hook(hook))
            yield

    def _adjust_gradient(
        self, weight: Tensor, reference: Tensor, mask: Tensor, gradient: Tensor
    ) -> Tensor:
        """Add the proximal term's gradient to `gradient`, and multiply the sum by `mask`."""
        difference = weight.detach() - reference
        return gradient.add(difference, alpha=self._constraints.proximal_weight).mul_(mask)
