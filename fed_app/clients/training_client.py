"""The NumPyClient that builds one job from its role and runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from flwr.client import NumPyClient
from flwr.common import Config, Metrics, NDArrays
from torch import nn

from fed_app.attacks.attack import AttackContext
from fed_app.attacks.building import build_attack_job
from fed_app.config.scenario import Scenario
from fed_app.datasets.dataset import Split
from fed_app.tasks.task import FROZEN_DIGEST_KEY, Task
from fed_app.training.job import JobContext, TrainingJob, build_standard_job
from fed_app.training.loss_selection import select_loss
from fed_app.training.trainer import Trainer

Role = Callable[[Split, JobContext], TrainingJob]
"""Builds a client's job for one round from its shard."""


@dataclass(frozen=True)
class HonestRole:
    """Trains with `adversarial.loss` if the client is attacked, or else with the task loss."""

    is_attacked: bool = False

    def __call__(self, shard: Split, context: JobContext) -> TrainingJob:
        job = build_standard_job(shard, context)
        return select_loss(job, context, is_attacked=self.is_attacked)


@dataclass(frozen=True)
class AttackerRole:
    """Runs `attack.name` as attacker `rank`. The shared samples, `pool`, default to the shard."""

    rank: int = 0
    pool: Split | None = None
    trigger_state: bytes = b""

    def __call__(self, shard: Split, context: JobContext) -> TrainingJob:
        pool = shard if self.pool is None else self.pool
        attack_context = AttackContext(
            **vars(context), rank=self.rank, pool=pool, trigger_state=self.trigger_state
        )
        return build_attack_job(build_standard_job(shard, context), attack_context)


@dataclass(eq=False)
class TrainingClient(NumPyClient):
    """Trains `model` on `shard`. The scenario seed, `number` and the round determine the reply."""

    model: nn.Module
    task: Task
    shard: Split
    scenario: Scenario
    number: int
    role: Role = build_standard_job

    def build_job(self, trainer: Trainer, server_round: int) -> TrainingJob:
        """Return this client's job for `server_round`, given the global model of `trainer`."""
        context = JobContext(
            scenario=self.scenario,
            task=self.task,
            model=trainer.load_global_model(),
            server_round=server_round,
            client_number=self.number,
        )
        return self.role(self.shard, context)

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        if FROZEN_DIGEST_KEY in config:
            self.task.check_frozen_digest(self.model, str(config[FROZEN_DIGEST_KEY]))
        trainer = Trainer(self.model, self.task, parameters)
        return self.run_job(trainer, self.build_job(trainer, int(config["round"])))

    def run_job(self, trainer: Trainer, job: TrainingJob) -> tuple[NDArrays, int, Metrics]:
        """Run `job` on `trainer`, and return the reply of `fit`."""
        result = trainer.run_job(job)
        metrics: Metrics = {"declared_loss": job.declared_loss}
        if result.train_loss is not None:
            metrics["train_loss"] = result.train_loss
        return result.arrays, len(job.labels), metrics
