"""Immutable training jobs, each of which specifies one client's round for a `Trainer`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from fed_app.config.components import STANDARD
from fed_app.config.groups.train import Train
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_seed
from fed_app.datasets.dataset import Split
from fed_app.tasks.task import Task
from fed_app.training.schedules import compute_learning_rate

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]
DataTransform = Callable[[Tensor, Tensor, np.random.Generator], tuple[Tensor, Tensor]]
UpdateTransform = Callable[[Tensor], Tensor]
# Trains the model in place from its current weights, and returns the training loss.
type TrainFunction = Callable[[TrainingJob], float | None]
type Procedure = Callable[[nn.Module, TrainingJob, TrainFunction], float | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class UpdateConstraints:
    """Constraints on a job's update, relative to the update of `reference_job`. 0 disables one.

    Attributes:
        reference_job: The job that is run first, from the same global model.
        norm_limit: The maximum norm of the update, as a multiple of the reference update's.
        masked_fraction: The fraction of weights that get no gradient: those with the largest
            reference update (Neurotoxin, Zhang et al., ICML 2022).
        proximal_weight: μ in the additional loss term μ/2 × ‖weights − reference weights‖².
        during_training: If false, only `norm_limit` applies, and only to the final update.
    """

    reference_job: TrainingJob
    norm_limit: float = 0.0
    masked_fraction: float = 0.0
    proximal_weight: float = 0.0
    during_training: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingJob:
    """Everything besides the global model that determines a client's reply.

    An update is the trainable weights minus the global model's, as one vector.

    Attributes:
        inputs: The shard's inputs.
        labels: The shard's labels.
        seed: The seed of all randomness in training.
        settings: The optimizer and batch settings. `lr` is the scheduled rate of this round.
        loss: Maps (model, inputs, labels) of a batch to the scalar to minimize.
        declared_loss: The loss name that the reply reports.
        skip_training: If true, the update is zero before `update_transform`.
        data_transform: Applied to each epoch's shuffled and augmented shard, which it may modify.
        frozen_layers: The number of trainable layers, counted from the last, that are not trained.
        later_phases: Jobs that continue from this job's weights, in order, under its `constraints`.
        procedure: Called as `procedure(model, job, train)` instead of `train(job)`, with the global
            weights in `model`. It leaves the reply's weights in `model`, and returns the loss.
        update_transform: Applied to the update after training.
        constraints: Applied during training, and again after `update_transform`.
        final_transform: Applied to the update last, so `constraints` do not limit it.
    """

    inputs: Tensor
    labels: Tensor
    seed: int
    settings: Train
    loss: Loss
    declared_loss: str = STANDARD
    skip_training: bool = False
    data_transform: DataTransform | None = None
    update_transform: UpdateTransform | None = None
    constraints: UpdateConstraints | None = None
    final_transform: UpdateTransform | None = None
    frozen_layers: int = 0
    later_phases: tuple[TrainingJob, ...] = ()
    procedure: Procedure | None = None

    @property
    def is_plain(self) -> bool:
        """Whether training is one unconstrained run of the training loop on all weights."""
        return not (self.constraints or self.frozen_layers or self.later_phases or self.procedure)


@dataclass(frozen=True, eq=False, kw_only=True)
class JobContext:
    """The inputs from which a client's job is built.

    `model` holds the global weights until a job runs. Treat `model` as read-only, and copy it for
    use during training.
    """

    scenario: Scenario
    task: Task
    model: nn.Module
    server_round: int
    client_number: int

    def derive_seed(self, purpose: str) -> int:
        """Return a seed that depends on `purpose`, the scenario's seed, round and client only."""
        return derive_seed(self.scenario.seed, purpose, self.server_round, self.client_number)


def build_standard_job(shard: Split, context: JobContext) -> TrainingJob:
    """Return the job that trains on the unmodified `shard` with the task's loss."""
    inputs, labels = context.task.to_tensors(shard)
    settings = context.scenario.train
    lr = compute_learning_rate(settings, context.server_round, context.scenario.rounds)
    return TrainingJob(
        inputs=inputs,
        labels=labels,
        seed=context.derive_seed("training"),
        settings=settings.model_copy(update={"lr": lr}),
        loss=context.task.compute_loss,
    )
