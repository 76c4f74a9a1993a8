"""Adaptive selection of a client's loss (Lee, IEEE Access 2024)."""

from dataclasses import replace
from functools import partial

from fed_app.training.adversarial_examples import apply_in_batches
from fed_app.training.adversarial_losses import (
    build_adversarial_loss,
    count_classes,
    generate_adversarial_examples,
)
from fed_app.training.job import JobContext, TrainingJob
from fed_app.training.perturbation_detection import detect_perturbation, reduce_perturbation


def select_loss(job: TrainingJob, context: JobContext, *, is_attacked: bool) -> TrainingJob:
    """Return `job` with `adversarial.loss` if the client's inputs are perturbed, else unchanged.

    With `adversarial.selection = "known"`, `is_attacked` selects the loss. With `"auto"`,
    `is_attacked` perturbs the inputs with PGD, and `detect_perturbation` selects the loss.
    """
    settings, model, inputs = context.scenario.adversarial, context.model, job.inputs
    uses_adversarial_loss = is_attacked
    if settings.selection == "auto":
        if is_attacked:
            attack = partial(generate_adversarial_examples, settings=settings)
            seed = context.derive_seed("exposure")
            inputs = apply_in_batches(attack, model, inputs, job.labels, seed)
        uses_adversarial_loss = detect_perturbation(model, inputs, job.labels, settings.eps)
        if uses_adversarial_loss:
            inputs = reduce_perturbation(model, inputs, job.labels, settings.eps)
    if not uses_adversarial_loss:
        return replace(job, inputs=inputs)
    loss = build_adversarial_loss(settings, count_classes(job.labels, context.task.output_count))
    return replace(job, inputs=inputs, loss=loss, declared_loss=settings.loss)
