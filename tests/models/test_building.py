import subprocess
import sys

import numpy as np
import pytest
import torch

from fed_app.config.components import MODELS
from fed_app.errors import FedwardError
from fed_app.models.building import build_model, get_arrays, select_device, set_arrays

USER_MODELS = """
from torch import nn
def build_linear(shape, classes): return nn.Linear(shape[0], classes)
def return_text(shape, classes): return "model"
def build_three_outputs(shape, classes): return nn.Linear(shape[0], 3)
def build_nine_inputs(shape, classes): return nn.Linear(9, classes)
def take_no_arguments(): return nn.Linear(4, 2)
class TrainingFailure(nn.Linear):
    def forward(self, x): return x[:, :2] if self.training else super().forward(x)
class TrainingText(nn.Linear):
    def forward(self, x): return "loss" if self.training else super().forward(x)
def build_detached_model(shape, classes): return TrainingFailure(shape[0], classes)
def build_text_model(shape, classes): return TrainingText(shape[0], classes)
def build_pooling_model(shape, classes): return nn.AdaptiveAvgPool1d(classes)
"""


@pytest.fixture
def user_models(tmp_path, monkeypatch):
    (tmp_path / "user_models.py").write_text(USER_MODELS)
    monkeypatch.syspath_prepend(tmp_path)


def test_models_package_does_not_import_torch():
    code = "import sys, fed_app.models; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (2, 9, 35)])
def test_build_model_accepts_any_image_shape(name, shape):
    assert build_model(name, shape, 5, seed=0)(torch.rand(3, *shape)).shape == (3, 5)


def test_lenet_has_published_layer_shapes():
    shapes = [array.shape for array in get_arrays(build_model("lenet", (1, 28, 28), 10, seed=0))]
    assert shapes[::2] == [(6, 1, 3, 3), (16, 6, 3, 3), (120, 576), (84, 120), (10, 84)]


def test_build_model_is_seeded_and_preserves_global_rng_state():
    state = torch.get_rng_state()
    first, repeated, other = (
        get_arrays(build_model("mlp", (4,), 2, seed))[0] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_get_arrays_returns_copies_that_round_trip():
    source, target = (build_model("resnet", (1, 8, 8), 2, seed) for seed in (1, 2))
    source(torch.rand(4, 1, 8, 8))
    arrays = get_arrays(source)
    set_arrays(target, arrays)
    for array in arrays:
        array[...] = 0
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert target.state_dict()["stem.1.num_batches_tracked"] == 1


def test_set_arrays_rejects_mismatched_shapes():
    arrays = get_arrays(build_model("mlp", (4,), 3, seed=0))
    with pytest.raises(FedwardError, match="the model needs"):
        set_arrays(build_model("mlp", (4,), 2, seed=0), arrays)


def test_build_model_resolves_import_path(user_models):
    assert build_model("user_models:build_linear", (4,), 2, seed=0).weight.shape == (2, 4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lenett", "Unknown name 'lenett'. Choose from lenet"),
        ("no_such_module:build_linear", "Cannot import"),
        ("user_models:missing", "Cannot import"),
        ("user_models:return_text", "returned str"),
        ("user_models:build_three_outputs", r"gave \(2, 3\)"),
        ("user_models:build_nine_inputs", "trial batch"),
        ("user_models:take_no_arguments", "input_shape, num_classes"),
        ("user_models:build_pooling_model", "nothing to train"),
        ("user_models:build_detached_model", "trial batch.*does not require grad"),
        ("user_models:build_text_model", "training mode gave str"),
        ("lenet", "needs images"),
        ("nin", "needs images"),
        ("resnet", "needs images"),
    ],
)
def test_build_model_error_names_cause(user_models, name, message):
    with pytest.raises(FedwardError, match=message):
        build_model(name, (4,), 2, seed=0)


def test_select_device_resolves_auto_and_rejects_missing_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [select_device(name).type for name in ("auto", "cpu", "cuda")] == ["cuda", "cpu", "cuda"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_device("auto").type == "cpu"
    with pytest.raises(FedwardError, match="no CUDA"):
        select_device("cuda")


@pytest.mark.parametrize(
    ("name", "options", "expected_shapes"),
    [
        ("mlp", {"hidden_sizes": []}, [(3, 64)]),
        ("mlp", {"hidden_sizes": [5]}, [(5, 64), (3, 5)]),
        ("lenet", {"channels": [2, 4], "hidden_sizes": []}, [(2, 1, 3, 3), (4, 2, 3, 3), (3, 144)]),
        (
            "resnet",
            {"channels": [4], "blocks_per_stage": 2},
            [(4, 1, 3, 3), *[(4, 4, 3, 3)] * 4, (3, 4)],
        ),
    ],
)
def test_build_model_applies_size_options(name, options, expected_shapes):
    model = build_model(name, (1, 8, 8), 3, seed=0, options=options)
    assert [array.shape for array in get_arrays(model) if array.ndim > 1] == expected_shapes


def test_mlp_without_hidden_layers_is_affine():
    model, inputs = build_model("mlp", (4,), 3, 0, {"hidden_sizes": []}), torch.rand(9, 4)
    weight, bias = model.parameters()
    torch.testing.assert_close(model(inputs), (2 * inputs - 1) @ weight.T + bias)


@pytest.mark.parametrize("dropout", [False, True])
def test_nin_is_stochastic_only_with_dropout(dropout):
    model = build_model("nin", (1, 8, 8), 3, 0, {"dropout": dropout})
    inputs = torch.rand(2, 1, 8, 8)
    assert torch.equal(model(inputs), model(inputs)) != dropout


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mlp", {"hidden_sizes": 64}),
        ("mlp", {"hidden_sizes": [0]}),
        ("lenet", {"initialization": "xavier"}),
        ("lenet", {"mean": 127.5}),
        ("lenet", {"mean": [0.5]}),
        ("lenet", {"std": 0}),
        ("mlp", {"depth": 2}),
        ("lenet", {"channels": [6]}),
        ("resnet", {"channels": []}),
        ("resnet", {"blocks_per_stage": 0}),
        ("nin", {"dropout": 0.2}),
    ],
)
def test_build_model_error_names_invalid_option(name, options):
    with pytest.raises(FedwardError, match=next(iter(options))):
        build_model(name, (1, 8, 8), 3, 0, options)


def test_lenet_standardizes_inputs_and_padding():
    model = build_model("lenet", (1, 28, 28), 10, 0, {"mean": 0.1, "std": 0.3})
    frame = model.frame(torch.ones(1, 1, 28, 28))
    assert [frame[0, 0, 0, 0].item(), frame[0, 0, 2, 2].item()] == pytest.approx([-1 / 3, 3])


@pytest.mark.parametrize(("initialization", "variance"), [("he", 2), ("pytorch", 1 / 3)])
def test_lenet_initialization_sets_weight_variance(initialization, variance):
    layer = build_model("lenet", (1, 28, 28), 10, 0, {"initialization": initialization}).dense1
    assert layer.weight.var().item() * layer.in_features == pytest.approx(variance, rel=0.05)
    assert layer.bias.any() == (initialization == "pytorch")
