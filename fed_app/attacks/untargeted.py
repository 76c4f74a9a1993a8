"""Untargeted poisoning attacks, which lower the global model's accuracy."""

from dataclasses import replace
from functools import partial

import torch

from fed_app.attacks.attack import Attack, AttackContext, sample_noise
from fed_app.attacks.backdoor import BackdoorAttack
from fed_app.training.job import TrainingJob


class LabelFlipAttack(Attack):
    """Replaces each label y with class count − 1 − y or, in regression, 2 × label mean − y."""

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        # Regression has `output_count` 1 and standardized labels, so the result is −`job.labels`.
        return replace(job, labels=context.task.output_count - 1 - job.labels)


class SignFlipAttack(Attack):
    """Trains honestly, and negates the update."""

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        return replace(job, update_transform=torch.neg)


class GaussianAttack(Attack):
    """Sends standard normal noise as its update."""

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        transform = partial(sample_noise, seed=context.derive_seed("noise"))
        return replace(job, skip_training=True, update_transform=transform)


class MixedAttack(Attack):
    """Attackers of odd `rank` flip labels, and attackers of even `rank` train a backdoor."""

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        attack = LabelFlipAttack() if context.rank % 2 else BackdoorAttack()
        return attack.transform_job(job, context)
