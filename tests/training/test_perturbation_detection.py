import pytest
import torch
from torch import nn

from fed_app.config.groups.adversarial import Adversarial
from fed_app.models.building import build_model
from fed_app.training import perturbation_detection
from fed_app.training.adversarial_examples import apply_in_batches, run_fgsm
from fed_app.training.adversarial_losses import generate_adversarial_examples
from fed_app.training.perturbation_detection import detect_perturbation, reduce_perturbation


def perturb_inputs(model, inputs, labels):
    return apply_in_batches(
        lambda *batch: generate_adversarial_examples(*batch, Adversarial()),
        model,
        inputs,
        labels,
        0,
    )


@pytest.fixture
def shard(sample_dataset):
    part = sample_dataset.test.take_samples(slice(100))
    return torch.from_numpy(part.to_model_inputs()), torch.from_numpy(part.labels)


@pytest.mark.parametrize("untrained", [False, True])
def test_detect_perturbation_detects_pgd_for_trained_and_untrained_model(
    trained_model, shard, untrained
):
    model = build_model("lenet", (1, 28, 28), 10, seed=1) if untrained else trained_model
    inputs, labels = shard
    assert not detect_perturbation(model, inputs, labels, 0.1)
    assert detect_perturbation(model, perturb_inputs(model, inputs, labels), labels, 0.1)


@pytest.mark.parametrize("eps", [8 / 255, 0.1])
@pytest.mark.parametrize("shard_size", [16, 200])
def test_detect_perturbation_detects_fgsm(trained_model, sample_dataset, eps, shard_size):
    test = sample_dataset.test
    inputs, labels = torch.from_numpy(test.to_model_inputs()), torch.from_numpy(test.labels)
    for rows in torch.arange(800).split(shard_size):
        examples = run_fgsm(trained_model, inputs[rows], labels[rows], eps)
        assert detect_perturbation(trained_model, examples, labels[rows], eps)
        assert not detect_perturbation(trained_model, inputs[rows], labels[rows], eps)


def test_detect_perturbation_detects_fgsm_on_small_sparse_table():
    model, labels = build_model("mlp", (100,), 3, seed=0), torch.arange(20) % 3
    inputs = (4 * torch.rand(20, 100, generator=torch.Generator().manual_seed(1)) - 3).clamp(min=0)
    assert not detect_perturbation(model, inputs, labels, 8 / 255)
    assert detect_perturbation(model, run_fgsm(model, inputs, labels, 8 / 255), labels, 8 / 255)


def test_residuals_omit_neighbors_outside_filter_range():
    values, expected = torch.tensor([0.0, 0.2, 0.9, 1.0]), torch.tensor([-0.1, 0.1, -0.05, 0.05])
    for compute_residuals, shape in [
        (perturbation_detection._compute_pixel_residuals, (1, 1, 1, 4)),
        (perturbation_detection._compute_column_residuals, (4, 1)),
    ]:
        torch.testing.assert_close(
            compute_residuals(values.view(shape), 0.25), expected.view(shape)
        )


def test_detect_perturbation_ignores_noise_and_distribution_shift(trained_model, shard):
    inputs, labels = shard
    signs = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0)).sign()
    assert not detect_perturbation(trained_model, (inputs + 0.1 * signs).clamp(0, 1), labels, 0.1)
    assert not detect_perturbation(trained_model, inputs.rot90(1, (2, 3)), labels, 0.1)
    assert not detect_perturbation(trained_model, 1 - inputs, labels, 0.1)
    assert not detect_perturbation(trained_model, inputs[labels == 3], labels[labels == 3], 0.1)


def test_detect_perturbation_supports_feature_rows():
    model = build_model("mlp", (50,), 3, seed=0)
    inputs = torch.rand(600, 50, generator=torch.Generator().manual_seed(1))
    labels = torch.arange(600) % 3
    assert not detect_perturbation(model, inputs, labels, 0.1)
    assert detect_perturbation(model, perturb_inputs(model, inputs, labels), labels, 0.1)


@pytest.mark.parametrize(("count", "eps"), [(1, 0.1), (5, 0.1), (5, 0.0), (5, 1e-30)])
def test_detect_perturbation_is_false_for_degenerate_inputs(count, eps):
    labels = torch.zeros(count, dtype=torch.long)
    assert not detect_perturbation(nn.Linear(3, 2), torch.ones(count, 3), labels, eps)


def test_reduce_perturbation_halves_fgsm_perturbation():
    model, inputs, labels = nn.Linear(8, 2), torch.full((2, 8), 0.5), torch.tensor([0, 1])
    restored = reduce_perturbation(model, run_fgsm(model, inputs, labels, 0.2), labels, 0.2)
    torch.testing.assert_close(restored, run_fgsm(model, inputs, labels, 0.1))
