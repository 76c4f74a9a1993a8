import numpy as np
import pytest
import torch
from torch import nn

from fed_app.models.fused.sequential import accelerate_sequentials
from fed_app.training.trainer import train_model


def build_network(*, padding=0, size=8, channels=(32, 64), dropout=0.0, pool_first=False):
    torch.manual_seed(size)
    activation = [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    features = channels[1] * ((size + 2 * padding - 2) // 2) * ((size + 2 * padding - 1) // 2)
    return nn.Sequential(
        nn.Conv2d(3, channels[0], 1),
        nn.Conv2d(*channels, 3, padding=padding),
        *(activation[::-1] if pool_first else activation),
        nn.Dropout(dropout),
        nn.Flatten(),
        nn.Linear(features, 512),
        nn.ReLU(inplace=True),
        nn.Linear(512, 4),
    )


def is_accelerated(model):
    with accelerate_sequentials(model):
        return any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("seed", range(8))
def test_accelerated_sequential_matches_stock_outputs_and_gradients(seed):
    rng = np.random.default_rng(seed)
    size, count = int(rng.integers(4, 12)), int(rng.choice([1, 3, 10, 17]))
    channels = tuple(map(int, rng.choice([32, 64, 96], 2)))
    model = build_network(padding=seed % 2, size=size, channels=channels, pool_first=seed > 5)
    inputs = torch.randn(count, 3, size, size + 1, requires_grad=True)

    def compute_results():
        outputs = model(inputs)
        return outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *model.parameters()])

    expected = compute_results()
    with accelerate_sequentials(model):
        assert "forward" in vars(model)
        actual = compute_results()
    assert "forward" not in vars(model)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_accelerated_sequential_returns_contiguous_outputs_and_propagates_nan():
    model = nn.Sequential(*list(build_network())[:4])
    inputs = torch.randn(2, 3, 8, 9)
    inputs[0, 0, 0, 0] = torch.nan
    with accelerate_sequentials(model):
        outputs = model(inputs)
    assert outputs.is_contiguous()
    assert outputs.isnan().flatten(1).any(1).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(2, 16, 8, 8), (2, 32, 3, 8)])
def test_accelerated_sequential_raises_stock_error_for_invalid_shape(shape):
    model = nn.Sequential(*list(build_network())[1:4])
    with accelerate_sequentials(model), pytest.raises(RuntimeError, match=r"channels|too small"):
        model(torch.zeros(shape))


def test_accelerate_sequentials_skips_unsupported_containers():
    class CustomLayer(nn.Identity):
        pass

    hooked, strided = build_network(), build_network()
    hooked[2].register_forward_hook(lambda *_: None)
    strided[1].stride = (2, 2)
    unsupported = [
        hooked,
        strided,
        build_network().double(),
        build_network(channels=(16, 64)),
        build_network().append(CustomLayer()),
    ]
    assert not any(map(is_accelerated, unsupported))
    assert is_accelerated(nn.ModuleList([build_network()]))


def test_accelerated_dropout_is_unbiased_and_off_in_evaluation_mode():
    model = nn.Sequential(*list(build_network(dropout=0.25))[:5])
    inputs = torch.randn(64, 3, 8, 9)
    with accelerate_sequentials(model), torch.no_grad():
        expected = model.eval()(inputs)
        factors = (model.train()(inputs) / expected)[expected > 0]
    assert (factors == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(factors[factors > 0], torch.full_like(factors[factors > 0], 4 / 3))


def test_train_model_on_accelerated_sequential_depends_only_on_seed():
    inputs, labels = torch.randn(12, 3, 8, 9), torch.arange(12) % 4
    settings = {"epochs": 1, "batch_size": 6, "lr": 0.1, "momentum": 0.9, "precision": "float32"}

    def train_network(seed, global_seed):
        model = build_network(dropout=0.5)
        torch.manual_seed(global_seed)
        train_model(model, inputs, labels, seed=seed, **settings)
        return model[1].weight

    assert torch.equal(train_network(1, 1), train_network(1, 2))
    assert not torch.equal(train_network(1, 1), train_network(2, 1))


@pytest.mark.parametrize(
    "variant", ["plain", "momentum", "decay", "clipped", "hook", "frozen", "shared"]
)
def test_train_model_on_accelerated_sequential_matches_stock_training(variant):
    inputs, labels = torch.randn(12, 3, 8, 9), torch.arange(12) % 4
    settings = {"epochs": 1, "batch_size": 6, "lr": 0.05, "precision": "float32", "seed": 0}
    settings |= {"momentum": 0.9 * (variant == "momentum"), "weight_decay": variant == "decay"}
    settings["max_gradient_norm"] = 0.1 * (variant == "clipped")

    def train_network(**options):
        model = build_network()
        if variant == "hook":
            model[6].weight.register_hook(lambda gradient: -gradient)
        if variant == "shared":
            layer = nn.Linear(512, 512)
            model.insert(8, layer).insert(8, layer)
        model[6].weight.requires_grad_(variant != "frozen")
        train_model(model, inputs, labels, **settings, **options)
        return model.state_dict()

    expected = train_network(loss=lambda model, x, y: nn.functional.cross_entropy(model(x), y))
    torch.testing.assert_close(train_network(), expected, atol=1e-6, rtol=1e-4)
