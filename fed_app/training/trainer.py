"""The trainer, which runs jobs, and its training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fed_app.models.fused.sequential import accelerate_sequentials
from fed_app.tasks.classification import compute_cross_entropy
from fed_app.tasks.task import Task
from fed_app.training.allocator import retain_freed_memory
from fed_app.training.augmentation import Augmentation
from fed_app.training.job import DataTransform, Loss, TrainingJob
from fed_app.training.optimizers import OptimizerName, build_optimizer
from fed_app.training.precision import Precision, uses_bfloat16
from fed_app.training.seeding import use_seed
from fed_app.training.steps import (
    backpropagate_loss,
    build_fused_pass,
    compute_batch_sizes,
    prepare_epoch_samples,
)
from fed_app.training.updates import ConstraintEnforcer, UpdateView, freeze_last_layers


@dataclass(frozen=True, eq=False)
class JobResult:
    """A job's exchanged arrays and last-epoch mean loss (None if training was skipped)."""

    arrays: list[NDArray[Any]]
    train_loss: float | None


class Trainer:
    """Runs any number of jobs on one `model`, each starting from `global_arrays`."""

    def __init__(self, model: nn.Module, task: Task, global_arrays: Sequence[NDArray[Any]]) -> None:
        self._model = model
        self._task = task
        self._global_arrays = global_arrays
        self._has_global_weights = False

    def load_global_model(self) -> nn.Module:
        """Return the model, reloading `global_arrays` only if a job has modified the weights."""
        if not self._has_global_weights:
            self._task.set_arrays(self._model, self._global_arrays)
            self._has_global_weights = True
        return self._model

    def run_job(self, job: TrainingJob) -> JobResult:
        """Run `job`. The result does not depend on the jobs that ran before it."""
        train_loss = self._apply_job(job)
        return JobResult(self._task.get_arrays(self._model), train_loss)

    def _apply_job(self, job: TrainingJob) -> float | None:
        """Train and transform the model's weights in place for `job`; return the training loss."""
        self.load_global_model()
        if job.is_plain and not (job.update_transform or job.final_transform):
            return self._train_model(job)
        view, enforcer = UpdateView(self._model), None
        if job.constraints:
            self._apply_job(job.constraints.reference_job)
            enforcer = ConstraintEnforcer(view, job.constraints, view.get_update())
            self.load_global_model()
        train = partial(self._train_phases, enforcer=enforcer)
        train_loss = job.procedure(self._model, job, train) if job.procedure else train(job)
        if job.update_transform:
            view.set_update(job.update_transform(view.get_update()))
        if enforcer:
            enforcer.project_update()
        if job.final_transform:
            view.set_update(job.final_transform(view.get_update()))
        return train_loss

    def _train_phases(self, job: TrainingJob, enforcer: ConstraintEnforcer | None) -> float | None:
        """Train `job` and its `later_phases` from the current weights; return the last loss."""
        for phase in job, *job.later_phases:
            if enforcer and job.constraints and job.constraints.during_training:
                train_loss = self._train_with_constraints(phase, enforcer)
            else:
                train_loss = self._train_model(phase)
        return train_loss

    def _train_with_constraints(
        self, job: TrainingJob, enforcer: ConstraintEnforcer
    ) -> float | None:
        def prepare_epoch(
            inputs: Tensor, labels: Tensor, rng: np.random.Generator
        ) -> tuple[Tensor, Tensor]:
            enforcer.project_update()
            transform = job.data_transform
            return transform(inputs, labels, rng) if transform else (inputs, labels)

        with enforcer.constrain_gradients():
            return self._train_model(replace(job, data_transform=prepare_epoch))

    def _train_model(self, job: TrainingJob) -> float | None:
        self._has_global_weights = False
        if job.skip_training:
            return None
        with freeze_last_layers(self._model, job.frozen_layers):
            return train_model(
                self._model,
                job.inputs,
                job.labels,
                **job.settings.model_dump(
                    exclude={"lr_schedule", "lr_step_rounds", "lr_step_factor"}
                ),
                seed=job.seed,
                loss=job.loss,
                transform=job.data_transform,
            )


def train_model(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    *,
    epochs: int,
    batch_size: int,
    lr: float,
    momentum: float,
    precision: Precision,
    seed: int,
    optimizer: OptimizerName = "sgd",
    weight_decay: float = 0.0,
    max_gradient_norm: float = 0.0,
    augmentation: Augmentation = "none",
    loss: Loss = compute_cross_entropy,
    transform: DataTransform | None = None,
) -> float:
    """Train `model` in place, and return the mean loss of the last epoch.

    `transform` receives each epoch's shuffled copy of the shard and may modify it. It runs after
    `augmentation`, so triggers are neither cropped nor flipped. `seed` determines all randomness,
    including `loss`'s use of PyTorch's global generator.
    """
    device = next(model.parameters()).device
    # Each epoch's gather would repeat the transposition of images that are stored channels-last.
    inputs, labels = inputs.to(device).contiguous(), labels.to(device)
    apply_gradients = build_optimizer(
        optimizer, model, lr=lr, weight_decay=weight_decay, momentum=momentum
    ).apply_gradients
    is_bfloat16 = uses_bfloat16(precision, model, device)
    rng = np.random.default_rng(seed)

    fused_pass = build_fused_pass(model, loss, inputs)
    compute_gradients = fused_pass or partial(backpropagate_loss, model, loss, is_bfloat16)

    def run_step(batch: Tensor, targets: Tensor) -> Tensor:
        value: Tensor = compute_gradients(batch, targets)
        if max_gradient_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_gradient_norm, foreach=True)
        apply_gradients()
        return value

    def run_epoch() -> float:
        epoch = prepare_epoch_samples(inputs, labels, rng, augmentation, transform)
        batch_sizes = compute_batch_sizes(len(epoch[1]), batch_size)
        batches, targets = (tensor.split(batch_sizes) for tensor in epoch)
        losses = torch.stack(list(map(run_step, batches, targets, strict=True)))
        return float(np.average(losses.tolist(), weights=batch_sizes))

    retain_freed_memory()
    model.train()
    # Other losses may need second derivatives, which the kernels lack.
    is_accelerated = loss is compute_cross_entropy and not (fused_pass or is_bfloat16)
    is_plain_sgd = optimizer == "sgd" and not (momentum or weight_decay or max_gradient_norm)
    sgd_lr = lr if is_plain_sgd else None
    acceleration = accelerate_sequentials(model, sgd_lr) if is_accelerated else nullcontext()
    with use_seed(int(rng.integers(2**63)), device), _flush_denormals(), acceleration:
        epoch_losses = [run_epoch() for _ in range(epochs)]
    return epoch_losses[-1]


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Flush denormal floats to zero, since arithmetic on denormal gradients is slow on CPUs."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
