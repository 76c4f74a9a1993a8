import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fed_app.models.fused import convolution, dense
from fed_app.models.fused.layers import ConvReluPool, Dense, PadNormalize
from fed_app.models.lenet import LeNet
from fed_app.models.mlp import MLP

batches = st.integers(1, 50)
channels = st.integers(1, 9)
sides = st.integers(4, 19)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def assert_same_function(layer, reference, inputs):
    """Assert that `layer` and `reference` have equal outputs and gradients, within 1e-4."""
    inputs.requires_grad_()
    actual, expected = layer(inputs), reference(inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    upstream = torch.randn_like(expected) / len(inputs) ** 0.5
    differentiated_tensors = [inputs, *layer.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(actual, differentiated_tensors, upstream),
        torch.autograd.grad(expected, differentiated_tensors, upstream),
        rtol=1e-4,
        atol=1e-4,
    )


def build_reference_convolution(layer):
    return lambda x: functional.max_pool2d(functional.conv2d(x, layer.weight, layer.bias).relu(), 2)


@settings(max_examples=60)
@given(batches, channels, channels, sides, sides)
@example(1, 1, 1, 4, 4)
@example(64, 6, 16, 15, 15)
def test_convolution_matches_torch(batch, in_channels, outputs, height, width):
    torch.manual_seed(0)
    layer = ConvReluPool(in_channels, outputs)
    inputs = torch.randn(batch, in_channels, height, width)
    assert_same_function(layer, build_reference_convolution(layer), inputs)


@settings(max_examples=60)
@given(batches, channels, channels, sides, sides)
@example(1, 1, 3, 5, 7)
def test_convolution_matches_torch_on_ties_and_zeros(batch, in_channels, outputs, height, width):
    torch.manual_seed(0)
    layer = ConvReluPool(in_channels, outputs)
    for parameter in layer.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    inputs = torch.randint(2, (batch, in_channels, height, width)).float()
    assert_same_function(layer, build_reference_convolution(layer), inputs)


@settings(max_examples=60)
@given(batches, st.integers(1, 70), st.integers(1, 40), st.booleans())
@example(1, 1, 1, True)
def test_dense_matches_torch(batch, features, outputs, relu):
    torch.manual_seed(0)
    layer = Dense(features, outputs, relu=relu)
    assert_same_function(layer, layer.apply_torch_ops, torch.randn(batch, features))


@given(batches, channels, sides, st.tuples(*[st.integers(0, 3)] * 4))
def test_pad_normalize_matches_torch(batch, in_channels, side, padding):
    layer = PadNormalize(padding, 0.25, 0.125)
    assert_same_function(
        layer, layer.apply_torch_ops, torch.rand(batch, in_channels, side, side + 1)
    )


@pytest.mark.parametrize("shape", [(1, 1, 28, 28), (37, 3, 32, 32), (5, 2, 9, 41)])
def test_lenet_matches_torch(shape):
    model = LeNet(shape[1:], 7)

    def apply_reference(x):
        for layer in model.children():
            x = layer.apply_torch_ops(x)
        return x

    assert_same_function(model, apply_reference, torch.rand(shape))


def test_convolution_accepts_strided_inputs_and_weights():
    layer = ConvReluPool(3, 4).to(memory_format=torch.channels_last)
    inputs = torch.randn(6, 9, 8, 3).permute(0, 3, 1, 2)[::2]
    assert_same_function(layer, build_reference_convolution(layer), inputs)


def test_convolution_loads_conv2d_state_dict():
    layer, convolution_layer = ConvReluPool(2, 3), nn.Conv2d(2, 3, 3)
    layer.load_state_dict(convolution_layer.state_dict())
    inputs = torch.rand(2, 2, 6, 6)
    torch.testing.assert_close(
        layer(inputs), functional.max_pool2d(convolution_layer(inputs).relu(), 2)
    )


def test_layers_fall_back_to_torch_for_other_dtypes_devices_and_empty_batches():
    model, inputs = LeNet((1, 28, 28), 10), torch.rand(3, 1, 28, 28)
    torch.testing.assert_close(
        copy.deepcopy(model).double()(inputs.double()).float(), model(inputs)
    )
    assert model(inputs[:0]).shape == (0, 10)
    assert model.to("meta")(inputs.to("meta")).shape == (3, 10)


def test_input_gradient_skips_weight_gradients(monkeypatch):
    monkeypatch.delattr(convolution, "compute_weight_gradients")
    monkeypatch.delattr(dense, "compute_bias_gradient")
    model, inputs = LeNet((1, 28, 28), 10), torch.rand(3, 1, 28, 28, requires_grad=True)
    (gradient,) = torch.autograd.grad(model(inputs).sum(), inputs)
    assert gradient.abs().sum() > 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_backward_supports_multiple_passes_and_retain_graph():
    model = LeNet((1, 28, 28), 10)
    reference = copy.deepcopy(model).double()
    first, second = torch.rand(2, 5, 1, 28, 28)
    for network, dtype in (model, torch.float32), (reference, torch.float64):
        network.conv1.requires_grad_(False)
        value = (network(first.to(dtype)) * network(second.to(dtype))).mean()
        value.backward(retain_graph=True)
        value.backward()
    torch.testing.assert_close(
        [parameter.grad for parameter in model.parameters()],
        [parameter.grad for parameter in reference.parameters()],
        check_dtype=False,
        rtol=1e-4,
        atol=1e-4,
    )


def test_output_is_independent_of_other_samples_in_batch():
    model, inputs = LeNet((1, 28, 28), 10), torch.rand(40, 1, 28, 28)
    inputs[0] = torch.nan
    logits = model(inputs)
    assert logits[0].isnan().all()
    assert torch.equal(logits[1:], torch.cat([model(sample[None]) for sample in inputs[1:]]))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (ConvReluPool(2, 3), (1, 3, 8, 8)),
        (ConvReluPool(2, 3), (1, 2, 3, 8)),
        (ConvReluPool(2, 3), (1, 2)),
        (Dense(5, 3, relu=True), (1, 4)),
    ],
)
def test_layers_reject_invalid_input_shape(layer, shape):
    with pytest.raises(ValueError, match="Expected"):
        layer(torch.zeros(shape))


def test_backward_rejects_second_derivative_and_modified_weights():
    layer, inputs = ConvReluPool(1, 2), torch.rand(1, 1, 4, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(layer(inputs).sum(), inputs, create_graph=True)
    value = layer(inputs).sum()
    nn.init.zeros_(layer.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("model_class", [LeNet, MLP])
@pytest.mark.parametrize("batch", [1, 30, 64])
def test_cross_entropy_shortcut_matches_autograd_and_skips_frozen_weights(batch, model_class):
    model = model_class((1, 28, 28), 10)
    model.dense2.bias.requires_grad_(False)
    reference = copy.deepcopy(model)
    for _ in range(2):  # The second iteration tests gradient accumulation.
        inputs, labels = torch.rand(batch, 1, 28, 28), torch.randint(10, (batch,))
        expected = functional.cross_entropy(reference(inputs), labels)
        expected.backward()
        assert model.get_cross_entropy_fast_path(inputs)(inputs, labels) == expected
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, reference))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["get_cross_entropy_fast_path", "get_pgd_fast_path"])
def test_fast_path_is_none_for_override_hook_or_float64(method):
    class ScaledMLP(MLP):
        def forward(self, inputs):
            return super().forward(inputs / 255)

    inputs, model = torch.rand(2, 5), MLP((5,), 10)
    assert getattr(model, method)(inputs) is not None
    assert getattr(ScaledMLP((5,), 10), method)(inputs) is None
    assert getattr(model, method)(inputs.double()) is None
    model.register_forward_hook(lambda *_: None)
    assert getattr(model, method)(inputs) is None
