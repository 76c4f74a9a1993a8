"""Adversarial training losses, computed from log-probabilities for numerical stability.

In the formulas, p and p' are the predicted distributions for the clean and the adversarial input.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.config.components.losses import GENERATOR_ENTRIES, LOSSES
from fed_app.config.groups.adversarial import Adversarial
from fed_app.errors import FedwardError
from fed_app.models.modes import use_evaluation_mode
from fed_app.training.adversarial_examples import run_fgsm, run_pgd
from fed_app.training.job import Loss
from fed_app.training.steps import PerturbedCrossEntropy

DEFAULT_BETA = 6.0


class LossSettings(Adversarial):
    """The `adversarial.*` settings, and the sample count of each class in the client's shard."""

    class_counts: tuple[int, ...]


def build_adversarial_loss(settings: Adversarial, class_counts: Sequence[int] = (1,)) -> Loss:
    """Return `adversarial.loss` with its `LossSettings` and `adversarial.options` bound to it."""
    function, options = LOSSES[settings.loss].load(), settings.keyword_arguments
    bound = LossSettings.model_construct(**dict(settings), class_counts=tuple(class_counts))

    def call_entry(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        result: Tensor = function(model, inputs, labels, bound, **options)
        return result

    return PerturbedCrossEntropy(call_entry) if settings.loss in GENERATOR_ENTRIES else call_entry


def count_classes(labels: Tensor, class_count: int) -> list[int]:
    """Return the `class_counts` argument of `build_adversarial_loss` for a shard's `labels`."""
    return labels.bincount(minlength=class_count).tolist()


def compute_trades_loss(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    settings: Adversarial,
    *,
    beta: float = DEFAULT_BETA,
) -> Tensor:
    """CE(p, y) + `beta` KL(p ‖ p'), where PGD maximizes the KL term (Zhang et al., ICML 2019)."""
    _check_options(beta=beta)
    clean = model(inputs).float().log_softmax(1)
    # CE(p', p) and KL(p ‖ p') differ by a constant, so PGD can maximize the cross-entropy.
    examples = generate_adversarial_examples(model, inputs, clean.detach().exp(), settings)
    attacked = model(examples).float().log_softmax(1)
    divergence = _compute_divergence(clean, attacked).mean()
    return functional.nll_loss(clean, labels) + beta * divergence


def compute_mart_loss(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    settings: Adversarial,
    *,
    beta: float = DEFAULT_BETA,
) -> Tensor:
    """CE(p', y) − log(1 − p'[k]) + `beta` KL(p ‖ p') (1 − p[y]) (Wang et al., ICLR 2020).

    k is the wrong class with the highest probability in p'.
    """
    _check_options(beta=beta)
    examples = generate_adversarial_examples(model, inputs, labels, settings)
    clean, attacked = (model(batch).float().log_softmax(1) for batch in (inputs, examples))
    true_class = labels[:, None]
    wrong_class = attacked.detach().scatter(1, true_class, -float("inf")).argmax(1, keepdim=True)
    log_complement = attacked.scatter(1, wrong_class, -float("inf")).logsumexp(1)
    error_probability = 1 - clean.gather(1, true_class)[:, 0].exp()
    penalty = beta * _compute_divergence(clean, attacked) * error_probability - log_complement
    loss: Tensor = functional.nll_loss(attacked, labels) + penalty.mean()
    return loss


def generate_n_fgsm_examples(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    settings: Adversarial,
    *,
    noise_ratio: float = 2.0,
    step_ratio: float = 1.0,
) -> Tensor:
    """Take one FGSM step from a noisy input (de Jorge et al., NeurIPS 2022).

    The noise is uniform in ±`noise_ratio` × ε, and the step size is `step_ratio` × ε. The result is
    not projected onto the ε-ball, since that projection promotes catastrophic overfitting.
    """
    _check_options(noise_ratio=noise_ratio, step_ratio=step_ratio)
    radius = noise_ratio * settings.eps
    noisy = (inputs + torch.empty_like(inputs).uniform_(-radius, radius)).clamp_(0, 1)
    return run_fgsm(model, noisy, labels, step_ratio * settings.eps)


def compute_calfat_loss(
    model: nn.Module, inputs: Tensor, labels: Tensor, settings: LossSettings, *, tau: float = 1.0
) -> Tensor:
    """CE(q', y), where PGD maximizes KL(q ‖ q') (Chen et al., NeurIPS 2022).

    q and q' are p and p' with `tau` × log(class count) added to each logit. A class that the shard
    lacks has the count 1.
    """
    _check_options(tau=tau)
    offsets = tau * torch.tensor(settings.class_counts, device=inputs.device).clamp(min=1).log()
    with use_evaluation_mode(model), torch.no_grad():
        clean = (model(inputs) + offsets).softmax(1)
    examples = run_pgd(
        model,
        inputs,
        clean,
        eps=settings.eps,
        step=settings.step,
        steps=settings.steps,
        logit_offsets=offsets,
    )
    return functional.cross_entropy(model(examples) + offsets, labels)


def generate_adversarial_examples(
    model: nn.Module, inputs: Tensor, target: Tensor, settings: Adversarial
) -> Tensor:
    """Run PGD on the cross-entropy against `target`, which holds labels or class probabilities."""
    return run_pgd(
        model, inputs, target, eps=settings.eps, step=settings.step, steps=settings.steps
    )


def _compute_divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """Return each sample's KL(p ‖ p'), from log-probabilities."""
    return (clean.exp() * (clean - attacked)).sum(1)


def _check_options(**options: float) -> None:
    for name, value in options.items():
        if type(value) not in (int, float) or not 0 <= value < float("inf"):
            raise FedwardError(
                f"adversarial.options: {name} = {value!r} must be a number of at least 0."
            )
