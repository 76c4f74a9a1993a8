"""The constrained backdoor of SoDa (Xu et al., 2025)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.attacks.attack import AttackContext
from fed_app.attacks.backdoor import BackdoorAttack
from fed_app.attacks.options import check_number
from fed_app.attacks.reference import train_reference
from fed_app.training.job import TrainFunction, TrainingJob


@dataclass(frozen=True, kw_only=True)
class ConstrainedAttack(BackdoorAttack):
    """Adds `distance_weight` × ‖w − h‖ + `cosine_weight` × (1 − cos(w, h)) to the poisoned loss.

    w is the vector of trainable weights, and h its value after the attacker's honest training.
    """

    distance_weight: float = 0.1
    cosine_weight: float = 100.0

    def __post_init__(self) -> None:
        check_number("distance_weight", self.distance_weight)
        check_number("cosine_weight", self.cosine_weight)

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        procedure = partial(self._train_constrained, job)
        return replace(super().transform_job(job, context), procedure=procedure)

    def compute_penalty(self, weights: Tensor, honest_weights: Tensor) -> Tensor:
        """Return the additional loss term for two weight vectors."""
        distance: Tensor = (weights - honest_weights).norm()
        cosine = functional.cosine_similarity(weights, honest_weights, dim=0)
        return self.distance_weight * distance + self.cosine_weight * (1 - cosine)

    def _train_constrained(
        self, honest_job: TrainingJob, model: nn.Module, job: TrainingJob, train: TrainFunction
    ) -> float | None:
        honest_state = train_reference(model, honest_job, train)
        weights = {name: item for name, item in model.named_parameters() if item.requires_grad}
        honest_weights = torch.cat([honest_state[name].flatten() for name in weights])

        def compute_current_penalty() -> Tensor:
            vector = torch.cat([weight.flatten() for weight in weights.values()])
            return self.compute_penalty(vector, honest_weights)

        return train(_add_penalty(job, compute_current_penalty))


def _add_penalty(job: TrainingJob, compute_penalty: Callable[[], Tensor]) -> TrainingJob:
    return replace(
        job,
        loss=lambda model, inputs, labels: job.loss(model, inputs, labels) + compute_penalty(),
        later_phases=tuple(_add_penalty(phase, compute_penalty) for phase in job.later_phases),
    )
