from math import log

import pytest
import torch
from torch import nn

from fed_app.config.components import LOSSES
from fed_app.config.groups.adversarial import Adversarial
from fed_app.errors import FedwardError
from fed_app.models.building import build_model
from fed_app.training import adversarial_losses, trainer

CLEAN = [[0.7, 0.2, 0.1], [0.5, 0.25, 0.25]]
ATTACKED = [[0.4, 0.5, 0.1], [0.1, 0.3, 0.6]]
LABELS = [0, 2]
KL = [
    0.7 * log(0.7 / 0.4) + 0.2 * log(0.2 / 0.5),
    0.5 * log(0.5 / 0.1) + 0.25 * log(0.25 / 0.3) + 0.25 * log(0.25 / 0.6),
]
# Expected loss sums over two samples. For MART, the highest wrong-class probabilities p'[k] are 0.5
# and 0.3.
SUMS = {
    "min-max": -log(0.4) - log(0.6),
    "trades": -log(0.7) - log(0.25) + 6 * (KL[0] + KL[1]),
    "mart": -log(0.4) - log(0.6) - log(0.5) - log(0.7) + 6 * (KL[0] * 0.3 + KL[1] * 0.75),
}


def build_loss(name, class_counts=(1,), **settings):
    settings = Adversarial(loss=name, **settings)
    return adversarial_losses.build_adversarial_loss(settings, class_counts)


def build_linear_model(weight):
    model = nn.Linear(len(weight[0]), len(weight), bias=False)
    model.weight.data = torch.tensor(weight)
    return model


@pytest.mark.parametrize("name", SUMS)
def test_loss_matches_formula_and_passes_pgd_target(name, monkeypatch):
    targets = []

    def return_fixed_examples(model, inputs, target, settings):
        targets.append(target)
        return torch.tensor(ATTACKED).log() + 3

    monkeypatch.setattr(adversarial_losses, "generate_adversarial_examples", return_fixed_examples)
    value = build_loss(name)(nn.Identity(), torch.tensor(CLEAN).log() - 1, torch.tensor(LABELS))
    assert float(value) == pytest.approx(SUMS[name] / 2, rel=1e-5)
    torch.testing.assert_close(targets, [torch.tensor(CLEAN if name == "trades" else LABELS)])


def test_min_max_equals_loss_at_worst_case_input():
    # The logits are (4x, 0), so the loss for class 0 is maximal at x = 0.5 - eps = 0.4.
    value = build_loss("min-max")(
        build_linear_model([[4.0], [0.0]]), torch.tensor([[0.5]]), torch.tensor([0])
    )
    assert value.item() == pytest.approx(log(1 + torch.e**-1.6))


def test_trades_gradient_includes_both_predictions(monkeypatch):
    inputs, examples = torch.tensor([[0.2, 0.9]]), torch.tensor([[0.3, 0.8]])
    monkeypatch.setattr(adversarial_losses, "generate_adversarial_examples", lambda *_: examples)
    model = build_linear_model([[1.0, -2.0], [0.5, 3.0]])
    clean, attacked = model(inputs).softmax(1)[0], model(examples).softmax(1)[0]
    formula = -clean[0].log() + 6 * (clean * (clean / attacked).log()).sum()
    value = build_loss("trades")(model, inputs, torch.tensor([0]))
    torch.testing.assert_close(
        *(torch.autograd.grad(each, model.weight) for each in (value, formula))
    )


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("label", [0, 1])
def test_loss_and_gradients_are_finite_for_large_logits(name, label):
    model = build_linear_model([[200.0], [-200.0]])
    value = build_loss(name)(model, torch.ones(1, 1), torch.tensor([label]))
    value.backward()
    assert value.isfinite()
    assert model.weight.grad.isfinite().all()
    assert value > 300 if label else value < 1e-6


@pytest.mark.parametrize("name", ["trades", "mart"])
def test_beta_option_scales_divergence_term(name, monkeypatch):
    examples = torch.tensor(ATTACKED).log()
    monkeypatch.setattr(adversarial_losses, "generate_adversarial_examples", lambda *_: examples)
    batch = nn.Identity(), torch.tensor(CLEAN).log(), torch.tensor(LABELS)
    zero, half = (float(build_loss(name, options=f"beta = {beta}")(*batch)) for beta in (0, 3))
    assert zero < half
    assert zero + 2 * (half - zero) == pytest.approx(SUMS[name] / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ("", -0.3, 0.1),
        ("noise_ratio = 1", -0.2, 0),
        ("noise_ratio = 0, step_ratio = 2", -0.2, -0.2),
    ],
)
def test_n_fgsm_steps_from_noise_without_projection(options, low, high):
    model, batches = build_linear_model([[4.0], [0.0]]), []
    model.register_forward_pre_hook(lambda _, arguments: batches.append(arguments[0].detach()))
    inputs, labels = torch.tensor([[0.5], [0.0]]).repeat(2000, 1), torch.zeros(4000).long()
    torch.manual_seed(0)
    value = build_loss("n-fgsm", options=options)(model, inputs, labels)
    noisy, examples = batches
    offsets = examples[::2] - 0.5
    assert [offsets.min(), offsets.max()] == pytest.approx([low, high], abs=0.002)
    assert noisy.min() == examples.min() == 0
    assert value.item() == pytest.approx((-4 * examples).exp().log1p().mean().item())


@pytest.mark.parametrize("tau", [0, 0.5, 1])
def test_calfat_adds_log_class_counts_in_attack_and_loss(tau, monkeypatch):
    examples, attack_arguments = torch.tensor(ATTACKED).log(), []

    def return_fixed_examples(model, inputs, target, logit_offsets, **budget):
        attack_arguments.extend([target, (examples + logit_offsets).softmax(1)])
        return examples

    monkeypatch.setattr(adversarial_losses, "run_pgd", return_fixed_examples)
    loss = build_loss("calfat", class_counts=[9, 0, 4], options=f"tau = {tau}")
    value = loss(nn.Identity(), torch.tensor(CLEAN).log(), torch.tensor(LABELS))
    clean, attacked = (
        nn.functional.normalize(torch.tensor(probabilities) * torch.tensor([9, 1, 4]) ** tau, p=1)
        for probabilities in (CLEAN, ATTACKED)
    )
    torch.testing.assert_close(value, -attacked[[0, 1], LABELS].log().mean())
    torch.testing.assert_close(attack_arguments, [clean, attacked])


@pytest.mark.parametrize(
    ("name", "option"),
    [("n-fgsm", "noise_ratio = -1"), ("n-fgsm", "step_ratio = inf"), ("calfat", "tau = '1'")],
)
def test_invalid_option_is_rejected(name, option):
    with pytest.raises(FedwardError, match=f"{option} must be a number"):
        build_loss(name, options=option)(nn.Identity(), torch.ones(1, 2), torch.tensor([0]))


@pytest.mark.parametrize("name", ["min-max", "n-fgsm"])
@pytest.mark.parametrize(("model_name", "shape"), [("lenet", (1, 12, 12)), ("mlp", (9,))])
def test_training_without_autograd_is_bit_identical(name, model_name, shape, monkeypatch):
    inputs = torch.rand(21, *shape, generator=torch.Generator().manual_seed(0))
    settings = {"epochs": 2, "batch_size": 8, "lr": 0.05, "momentum": 0.5, "precision": "float32"}
    loss = build_loss(name, steps=2)

    def train_copy(loss):
        model = build_model(model_name, shape, 3, seed=0)
        value = trainer.train_model(
            model, inputs, torch.arange(21) % 3, **settings, seed=0, loss=loss
        )
        return value, model.state_dict()

    expected = train_copy(lambda *batch: loss(*batch))
    monkeypatch.setattr(trainer, "backpropagate_loss", lambda *_: pytest.fail("Autograd was used."))
    torch.testing.assert_close(train_copy(loss), expected, rtol=0, atol=0)
