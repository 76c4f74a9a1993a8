"""Builds an attacker's job from `attack.name` and the evasion settings."""

from dataclasses import replace

from torch import Tensor

from fed_app.attacks.attack import Attack, AttackContext, sample_noise
from fed_app.attacks.schedule import apply_schedule
from fed_app.config.components import ATTACKS
from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError
from fed_app.training.adversarial_losses import build_adversarial_loss, count_classes
from fed_app.training.job import TrainingJob, UpdateConstraints


def build_attack(scenario: Scenario) -> Attack:
    """Instantiate `attack.name` with its options."""
    name = scenario.attack.name
    attack_class = ATTACKS[name].load()
    if not (isinstance(attack_class, type) and issubclass(attack_class, Attack)):
        raise FedwardError(
            f"attack.name = {name!r} must be a subclass of fed_app.attacks.attack.Attack."
        )
    try:
        return attack_class(**scenario.attack.attack_arguments)
    except (TypeError, ValueError) as error:
        raise FedwardError(f"Cannot instantiate attack.name = {name!r}: {error}") from error


def build_attack_job(honest_job: TrainingJob, context: AttackContext) -> TrainingJob:
    """Return the attacker's job, with honest training in rounds where the attack is inactive."""
    scenario, job = context.scenario, honest_job
    if scenario.attack.is_active(context.server_round):
        job = build_attack(scenario).transform_job(honest_job, context)
        if not isinstance(job, TrainingJob):
            raise FedwardError(
                f"transform_job of attack.name = {scenario.attack.name!r} returned "
                f"{type(job).__name__}, expected TrainingJob."
            )
        job = _apply_evasions(job, honest_job, context)
    if scenario.attack.cover != "none":
        job = replace(job, declared_loss=scenario.adversarial.loss)
    return job


def _apply_evasions(
    job: TrainingJob, honest_job: TrainingJob, context: AttackContext
) -> TrainingJob:
    settings = context.scenario.attack
    has_own_loss = job.loss is not honest_job.loss
    has_own_data = job.inputs is not honest_job.inputs or job.labels is not honest_job.labels
    # An attack that only transforms the update needs unconstrained, honest training first.
    alters_training = has_own_loss or has_own_data or job.data_transform is not None
    if settings.cover == "train" and alters_training and not has_own_loss:
        class_counts = count_classes(job.labels, context.task.output_count)
        job = replace(job, loss=build_adversarial_loss(context.scenario.adversarial, class_counts))
    clean_job = replace(honest_job, loss=honest_job.loss if has_own_loss else job.loss)
    job = apply_schedule(job, clean_job if alters_training else None, context)
    if settings.norm_limit or settings.mask or settings.stealth:
        constraints = UpdateConstraints(
            reference_job=honest_job,
            norm_limit=settings.norm_limit,
            masked_fraction=settings.mask,
            proximal_weight=settings.stealth,
            during_training=alters_training,
        )
        job = replace(job, constraints=constraints)
    if settings.scale != 1 or settings.noise:
        noise_seed, attack_transform = context.derive_seed("noise"), job.final_transform

        def scale_and_add_noise(update: Tensor) -> Tensor:
            scaled = (attack_transform(update) if attack_transform else update) * settings.scale
            return scaled + settings.noise * scaled.std() * sample_noise(scaled, noise_seed)

        job = replace(job, final_transform=scale_and_add_noise)
    return job
