"""Measures a trigger's attack success rate (ASR) on a model."""

from torch import Tensor, nn

from fed_app.attacks.triggers import TriggerContext
from fed_app.tasks.task import compute_outputs

# A regression backdoor succeeds on a sample if the prediction shift is at least
# `MIN_SHIFT_FRACTION` × `attack.shift`.
MIN_SHIFT_FRACTION = 0.5


def select_relabeled_samples(
    context: TriggerContext, inputs: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the inputs whose labels the label mapping changes, and their new labels."""
    targets = context.map_labels(labels)
    is_relabeled = targets != labels
    return inputs[is_relabeled], targets[is_relabeled]


def compute_attack_metrics(
    context: TriggerContext, model: nn.Module, clean: Tensor, triggered: Tensor, targets: Tensor
) -> dict[str, float]:
    """Return `asr` and, in regression, `prediction_shift` in standard deviations of the labels."""
    outputs = compute_outputs(model, triggered)
    if context.scenario.task != "regression":
        return {"asr": float((outputs.argmax(1) == targets).double().mean())}
    changes = (outputs - compute_outputs(model, clean)).double()
    is_success = changes / context.scenario.attack.shift >= MIN_SHIFT_FRACTION
    return {"asr": float(is_success.double().mean()), "prediction_shift": float(changes.mean())}
