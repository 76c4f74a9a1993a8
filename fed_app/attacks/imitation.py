"""The base of the adaptive attacks: fine-tunes a backdoor into the attacker's honest model."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.attacks.attack import Attack, AttackContext
from fed_app.attacks.backdoor import build_trigger_context
from fed_app.attacks.bar_patterns import Trigger
from fed_app.attacks.options import check_number
from fed_app.attacks.triggers import TriggerContext, build_scenario_trigger
from fed_app.models.modes import use_evaluation_mode
from fed_app.training.job import TrainFunction, TrainingJob
from fed_app.training.updates import UpdateView

# Maps the model and a clean batch's inputs and labels to an additional loss term.
type Penalty = Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class HonestReference:
    """An attacker's round after honest training. `view` tracks the model that is fine-tuned."""

    context: AttackContext
    job: TrainingJob
    model: nn.Module
    view: UpdateView
    update: Tensor
    trigger: Trigger
    trigger_context: TriggerContext
    rng: np.random.Generator


@dataclass(frozen=True, kw_only=True)
class ImitationAttack(Attack):
    """Trains honestly, then minimizes a backdoor loss, a distillation loss and `build_penalty`.

    The fine-tuning uses Adam, at `step_size` × the root mean square of the honest update Δₕ.
    `proximal_weight` × ‖Δ − Δₕ‖² / ‖Δₕ‖² keeps the update Δ correlated with honest updates.
    """

    step_size: float = 0.3
    proximal_weight: float = 0.3

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_number(name, value)

    def build_penalty(self, reference: HonestReference) -> Penalty:
        """Return the loss term that targets the defense's signals."""
        return lambda model, inputs, labels: torch.zeros(())

    def finalize_update(self, reference: HonestReference, train: TrainFunction) -> None:
        """Modify the fine-tuned weights in `reference.view`, before they are sent."""

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        trigger_context = build_trigger_context(context)
        trigger = build_scenario_trigger(trigger_context)
        losses: list[Penalty] = []  # The fine-tuning loss exists only after honest training.

        def train_backdoor(
            model: nn.Module, attack_job: TrainingJob, train: TrainFunction
        ) -> float | None:
            view = UpdateView(model)
            honest_loss = train(job)
            update = view.get_update()
            if not update.norm() > 0:
                return honest_loss
            rng = np.random.default_rng(context.derive_seed("imitation"))
            honest_model = deepcopy(model).eval().requires_grad_(False)
            reference = HonestReference(
                context, job, honest_model, view, update, trigger, trigger_context, rng
            )
            losses[:] = [self._build_loss(reference)]
            lr_factor = self.step_size * float(update.square().mean().sqrt()) / job.settings.lr
            train(_use_adam(attack_job, lr_factor))
            self.finalize_update(reference, train)
            return honest_loss

        return replace(job, loss=lambda *batch: losses[0](*batch), procedure=train_backdoor)

    def _build_loss(self, reference: HonestReference) -> Penalty:
        compute_penalty, view = self.build_penalty(reference), reference.view
        context, honest_weights = reference.context, view.initial_vector + reference.update
        proximal_factor = self.proximal_weight / reference.update.square().sum()

        def compute_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
            weights = torch.cat([weight.flatten() for weight in view.weights])
            loss: Tensor = proximal_factor * (weights - honest_weights).square().sum()
            # Evaluation mode keeps the honest model's BatchNorm statistics.
            with use_evaluation_mode(model):
                loss = loss + functional.huber_loss(model(inputs), reference.model(inputs))
                if count := ceil(context.scenario.attack.poison_rate * len(labels)):
                    triggered = reference.trigger(inputs[:count], reference.rng)
                    targets = reference.trigger_context.map_labels(labels[:count])
                    loss = loss + context.task.compute_loss(model, triggered, targets)
                return loss + compute_penalty(model, inputs, labels)

        return compute_loss


def _use_adam(job: TrainingJob, lr_factor: float) -> TrainingJob:
    changes = {"optimizer": "adam", "lr": lr_factor * job.settings.lr, "weight_decay": 0.0}
    return replace(
        job,
        settings=job.settings.model_copy(update=changes),
        later_phases=tuple(_use_adam(phase, lr_factor) for phase in job.later_phases),
    )
