"""An attacker's local training schedule: epochs, learning rates and frozen layers."""

from dataclasses import replace

from fed_app.attacks.attack import AttackContext
from fed_app.training.job import TrainingJob

LR_STEP_FACTOR = 0.1


def apply_schedule(
    job: TrainingJob, clean_job: TrainingJob | None, context: AttackContext
) -> TrainingJob:
    """Split `job` into one phase per learning rate, then `attack.clean-epochs` of `clean_job`."""
    attack, settings = context.scenario.attack, job.settings
    epochs = attack.epochs or settings.epochs
    # `attack.lr` follows `train.lr-schedule`, which `settings.lr` already includes.
    lr = attack.lr * (settings.lr / context.scenario.train.lr) if attack.lr else settings.lr
    interval = attack.lr_step_epochs or epochs
    schedule = [
        (job, min(interval, epochs - start), lr * LR_STEP_FACTOR**index)
        for index, start in enumerate(range(0, epochs, interval))
    ]
    if clean_job and attack.clean_epochs:
        schedule.append((clean_job, attack.clean_epochs, schedule[-1][2]))
    first_phase, *later_phases = (
        replace(
            phase,
            seed=context.derive_seed(f"training phase {index}") if index else job.seed,
            settings=settings.model_copy(update={"epochs": phase_epochs, "lr": phase_lr}),
            frozen_layers=attack.frozen_layers or job.frozen_layers,
            later_phases=(),
        )
        for index, (phase, phase_epochs, phase_lr) in enumerate(schedule)
    )
    return replace(first_phase, later_phases=(*later_phases, *job.later_phases))
