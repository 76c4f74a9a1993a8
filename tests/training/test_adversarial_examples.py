from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from fed_app.config.settings import to_scenario
from fed_app.evaluation.classification import evaluate_classifier
from fed_app.evaluation.robustness import compute_robust_accuracy
from fed_app.models.lenet import LeNet
from fed_app.models.mlp import MLP
from fed_app.training.adversarial_examples import (
    BATCH_SIZE,
    apply_in_batches,
    draw_samples,
    run_fgsm,
    run_pgd,
)


def run_short_pgd(model, inputs, labels, eps=0.1):
    return run_pgd(model, inputs, labels, eps=eps, step=eps / 2, steps=4)


both_attacks = pytest.mark.parametrize("attack", [run_short_pgd, partial(run_fgsm, eps=0.1)])


@both_attacks
def test_attack_reaches_worst_case_of_linear_model_within_unit_range(attack):
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = torch.tensor([[1.0, -1, 2, -3], [0, 0, 0, 0]])
    inputs = torch.tensor([[0.5, 0.5, 0.04, 0.97]] * 2)
    with torch.no_grad():
        examples = attack(model, inputs, torch.tensor([0, 1]))
    torch.testing.assert_close(examples, torch.tensor([[0.4, 0.6, 0, 1], [0.6, 0.4, 0.14, 0.87]]))
    assert not examples.requires_grad
    assert inputs[0, 0] == 0.5


@both_attacks
@pytest.mark.parametrize("modes", [(True, True), (False, False), (True, False)])
def test_attack_preserves_modes_buffers_and_gradients(attack, modes):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    model.train(modes[0])[1].train(modes[1])
    model[0].weight.grad = torch.ones(4, 3)
    state, before = deepcopy(model.state_dict()), [part.training for part in model.modules()]
    attack(model, torch.rand(6, 3), torch.tensor([0, 1] * 3))
    assert [part.training for part in model.modules()] == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model[0].weight.grad, torch.ones(4, 3))
    assert all(parameter.grad is None for parameter in list(model.parameters())[1:])


def test_pgd_adds_logit_offsets():
    model = nn.Linear(1, 3, bias=False)
    model.weight.data = torch.tensor([[0.0], [1], [-1]])
    inputs, labels = torch.tensor([[0.5]]), torch.tensor([0])
    for offsets, expected in ([0.0, 9, 0], 0.6), ([0.0, 0, 9], 0.4):
        examples = run_pgd(
            model, inputs, labels, eps=0.1, step=0.2, steps=1, logit_offsets=torch.tensor(offsets)
        )
        assert examples.item() == pytest.approx(expected)


@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize("batch_size", [1, 10, 33])
@pytest.mark.parametrize(
    ("model_class", "shape"), [(LeNet, (1, 28, 28)), (MLP, (13,)), (MLP, (3, 4, 5))]
)
def test_fused_pgd_matches_autograd(model_class, shape, batch_size, has_probabilities):
    torch.manual_seed(batch_size)
    model, inputs = model_class(shape, 7), torch.rand(batch_size, *shape)
    probabilities = torch.randn(batch_size, 7).softmax(1)
    target = probabilities if has_probabilities else probabilities.argmax(1)
    assert model.get_pgd_fast_path(inputs)
    results = []
    for variant in model, nn.Sequential(model):
        torch.manual_seed(0)
        results.append(run_short_pgd(variant, inputs, target))
    # Rounding can flip the sign of a gradient near 0.
    assert torch.isclose(*results).float().mean() > 0.999
    assert (results[0] - inputs).abs().max() == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize("target", [torch.zeros(3, dtype=torch.long), torch.ones(2, 5)])
def test_fused_pgd_rejects_target_of_another_shape(target):
    with pytest.raises(ValueError, match=r"target for \(2, 4\) logits"):
        run_short_pgd(MLP((3,), 4), torch.rand(2, 3), target)


def test_apply_in_batches_is_seeded_and_preserves_order_and_rng_state():
    model, labels = nn.Linear(1, 2), torch.arange(2 * BATCH_SIZE + 1)
    inputs, state = torch.zeros(len(labels), 1), torch.get_rng_state()

    def add_label_noise(model, inputs, labels):
        assert len(inputs) <= BATCH_SIZE
        return labels[:, None] + torch.rand_like(inputs) / 2

    first, again, other = (
        apply_in_batches(add_label_noise, model, inputs, labels, seed) for seed in (1, 1, 2)
    )
    assert torch.equal(first.long()[:, 0], labels)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("eps", [0.03, 0.1])
def test_pgd_20_matches_foolbox_within_one_point(trained_model, sample_dataset, eps):
    foolbox = pytest.importorskip("foolbox")
    inputs, labels = (
        torch.from_numpy(sample_dataset.test.to_model_inputs()),
        torch.from_numpy(sample_dataset.test.labels),
    )
    scenario = to_scenario({"adversarial.eps": eps, "adversarial.step": eps / 5})
    accuracy = compute_robust_accuracy(trained_model, inputs, labels, scenario)
    torch.manual_seed(0)
    reference_attack = foolbox.attacks.LinfPGD(abs_stepsize=eps / 5, steps=20, random_start=True)
    wrapped = foolbox.PyTorchModel(trained_model.eval(), bounds=(0, 1), device="cpu")
    is_misclassified = reference_attack(wrapped, inputs, labels, epsilons=eps)[2]
    assert accuracy == pytest.approx(1 - float(is_misclassified.float().mean()), abs=0.01)
    assert 0.02 < accuracy < evaluate_classifier(trained_model, inputs, labels).accuracy - 0.1


def test_draw_samples_covers_all_classes_of_sorted_data():
    labels = torch.arange(1000) // 250
    inputs, drawn_labels = draw_samples(labels[:, None], labels, 100)
    assert torch.equal(inputs[:, 0], drawn_labels)
    assert len(drawn_labels) == 100
    assert drawn_labels.bincount(minlength=4).min() > 10
