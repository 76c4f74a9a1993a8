"""SGD, Adam and AdamW, equivalent to `torch.optim` with `fused=True`.

Constructing a `torch.optim` optimizer imports PyTorch's compiler, which a SuperNode would repeat in
every round. The per-step overhead of `torch.optim` also exceeds LeNet's update time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

OptimizerName = Literal["sgd", "adam", "adamw"]


class Optimizer(ABC):
    """Updates all of a model's trainable parameters in one call."""

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        parameters = list(model.parameters())
        for parameter in parameters:
            parameter.grad = None
        self.lr, self.weight_decay = lr, weight_decay
        self._entries = [
            (parameter, (parameter.detach(), *self._create_state(parameter)))
            for parameter in parameters
            if parameter.requires_grad
        ]

    def apply_gradients(self) -> None:
        """Update the parameters that have a gradient, and reset their gradients to None."""
        gradients, rows = [], []
        for parameter, row in self._entries:
            if (gradient := parameter.grad) is not None:
                gradients.append(gradient)
                rows.append(row)
                parameter.grad = None
        self._update_weights(gradients, *zip(*rows, strict=True))

    @abstractmethod
    def _create_state(self, parameter: Tensor) -> tuple[Tensor, ...]:
        """Return the initial state tensors of `parameter`."""

    @abstractmethod
    def _update_weights(self, gradients: list[Tensor], *columns: tuple[Tensor, ...]) -> None:
        """Apply `gradients`. `columns` holds the weight list, then one list per state tensor."""


class SGD(Optimizer):
    """SGD with momentum. Weight decay is added to the gradient."""

    def __init__(self, model: nn.Module, lr: float, weight_decay: float, momentum: float) -> None:
        self.momentum = momentum
        super().__init__(model, lr, weight_decay)

    def _create_state(self, parameter: Tensor) -> tuple[Tensor, ...]:
        return (torch.zeros_like(parameter) if self.momentum else parameter.new_empty(0),)

    def _update_weights(self, gradients: list[Tensor], *columns: tuple[Tensor, ...]) -> None:
        weights, velocities = columns
        torch._fused_sgd_(
            weights,
            gradients,
            velocities if self.momentum else [],
            weight_decay=self.weight_decay,
            momentum=self.momentum,
            lr=self.lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )


class Adam(Optimizer):
    """Adam with PyTorch's default β and ε. Weight decay is added to the gradient."""

    _run_kernel: Callable[..., None] = staticmethod(torch._fused_adam_)

    def _create_state(self, parameter: Tensor) -> tuple[Tensor, ...]:
        step_count = torch.zeros((), dtype=torch.float32, device=parameter.device)
        return torch.zeros_like(parameter), torch.zeros_like(parameter), step_count

    def _update_weights(self, gradients: list[Tensor], *columns: tuple[Tensor, ...]) -> None:
        weights, first_moments, second_moments, step_counts = columns
        torch._foreach_add_(step_counts, 1)
        self._run_kernel(
            weights,
            gradients,
            first_moments,
            second_moments,
            [],
            step_counts,
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, ICLR 2019)."""

    _run_kernel = staticmethod(torch._fused_adamw_)


def build_optimizer(
    name: OptimizerName, model: nn.Module, *, lr: float, weight_decay: float, momentum: float
) -> Optimizer:
    """Return the optimizer `name` with zeroed state. Only SGD uses `momentum`."""
    if name == "sgd":
        return SGD(model, lr, weight_decay, momentum)
    return {"adam": Adam, "adamw": AdamW}[name](model, lr, weight_decay)
