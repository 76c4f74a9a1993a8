"""The interface of an attack."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fed_app.datasets.dataset import Split
from fed_app.training.job import JobContext, TrainingJob

Floats = NDArray[np.floating]
# The fit config key of `AttackContext.trigger_state`.
TRIGGER_STATE_KEY = "trigger-state"


@dataclass(frozen=True, eq=False, kw_only=True)
class AttackContext(JobContext):
    """The inputs from which an attacker's job is built.

    Attributes:
        rank: The client's index among the attackers.
        pool: The samples that the attackers share.
        trigger_state: The attackers' current `optimized` trigger in a simulation, or empty.
    """

    rank: int
    pool: Split
    trigger_state: bytes = b""


class Attack(ABC):
    """Converts an honest training job to a malicious job.

    The constructor takes `attack.options` as keyword arguments.
    """

    @abstractmethod
    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        """Return a modified copy of the honest `job`, as `dataclasses.replace` makes one."""


class OmniscientAttack(Attack):
    """Computes its update from the round's honest updates, so it requires a simulation."""

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        # The server replaces this job's reply with the result of `craft_update`.
        return replace(job, skip_training=True)

    @abstractmethod
    def craft_update(self, honest_updates: Floats, attacker_count: int) -> Floats:
        """Return the update that every attacker sends for one layer.

        `honest_updates` has one row per honest client.
        """

    def craft_updates(self, layers: Iterable[Floats], attacker_count: int) -> list[Floats]:
        """Return the update of each of `layers`. Override this if the layers are coupled."""
        return [self.craft_update(honest_updates, attacker_count) for honest_updates in layers]


def sample_noise(update: Tensor, seed: int) -> Tensor:
    """Return standard normal noise with the length and the device of `update`."""
    noise = np.random.default_rng(seed).standard_normal(len(update), dtype=np.float32)
    return torch.from_numpy(noise).to(update.device)
