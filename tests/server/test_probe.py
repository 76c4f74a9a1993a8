import numpy as np
import pytest
import torch
from torch import nn

from fed_app.server.probe import torch_probe
from fed_app.strategies import LayerAD, Updates
from fed_app.strategies.layout import Layout

INPUTS = np.random.default_rng(0).normal(size=(40, 6)).astype("f")
LABELS = (INPUTS[:, 0] > 0).astype(int)


class Head(nn.Linear):
    def __init__(self, width, format_output):
        torch.manual_seed(0)
        super().__init__(6, width)
        self.format_output = format_output

    def forward(self, inputs):
        return self.format_output(super().forward(inputs), inputs)


def get_arrays(model):
    return [tensor.numpy().copy() for tensor in model.state_dict().values()]


OUTPUT_FORMATS = {
    "one logit": (1, lambda z, x: z),
    "squeezed logit": (1, lambda z, x: z.squeeze()),
    "sigmoid": (1, lambda z, x: z.sigmoid()),
    "flattened sigmoid": (1, lambda z, x: z.sigmoid().view(-1)),
    "softmax": (2, lambda z, x: z.softmax(1)),
    "log-softmax": (2, lambda z, x: z.log_softmax(1)),
    "logits and features": (2, lambda z, x: (z, x)),
    "features and logits": (2, lambda z, x: (x, z)),
    "features and one logit": (1, lambda z, x: [x, z]),
    "dictionary": (2, lambda z, x: {"loss": z.sum(), "hidden": x[:, :2], "logits": z}),
}


@pytest.fixture(params=OUTPUT_FORMATS)
def model(request):
    return Head(*OUTPUT_FORMATS[request.param])


def test_torch_probe_returns_log_odds_and_gradient_for_each_output_format(model):
    weight, bias = get_arrays(model)
    direction = np.array([1] if len(bias) == 1 else [-1, 1], "f")
    logits, backward = torch_probe(model, INPUTS, LABELS).load([weight, bias])(INPUTS)
    expected = (INPUTS @ weight.T + bias) @ direction
    assert logits[:, 1] - logits[:, 0] == pytest.approx(expected, abs=1e-5)
    gradient = backward(np.tile(np.array([-1, 1], "f"), (len(INPUTS), 1)))
    assert gradient == pytest.approx(np.tile(direction @ weight, (len(INPUTS), 1)), abs=1e-5)


def test_layer_ad_accepts_honest_clients_for_each_output_format(model):
    arrays, models = get_arrays(model), {}
    direction = np.array([1] if len(arrays[1]) == 1 else [-1, 1], "f")
    for client in range(6):
        rows = np.random.default_rng(client).choice(len(LABELS), 30, replace=False)
        log_odds = (INPUTS[rows] @ arrays[0].T + arrays[1]) @ direction
        errors = np.outer(1 / (1 + np.exp(-log_odds)) - LABELS[rows], direction).astype("f")
        gradients = errors.T @ INPUTS[rows] / len(rows), errors.mean(axis=0)
        models[str(client)] = [a - 0.3 * g for a, g in zip(arrays, gradients, strict=True)]
    defense = LayerAD(probe=torch_probe(model, INPUTS, LABELS), seed=0).defense
    assert defense(Updates.of(models, arrays)).excluded == []


def test_torch_probe_accepts_float64_tensors_and_float_label_column():
    model = Head(*OUTPUT_FORMATS["one logit"])
    probe = torch_probe(model, torch.tensor(INPUTS).double(), torch.tensor(LABELS).float()[:, None])
    assert probe.labels.tolist() == LABELS.tolist()
    assert probe.load(get_arrays(model))(probe.inputs)[0].shape == (40, 2)


def test_torch_probe_rejects_output_with_too_few_classes():
    with pytest.raises(ValueError, match=r"3 classes.*shapes \[\(2, 1\)\]"):
        torch_probe(Head(*OUTPUT_FORMATS["one logit"]), INPUTS, np.arange(40) % 3)


def test_torch_probe_rejects_negative_labels():
    with pytest.raises(ValueError, match="from 0"):
        torch_probe(Head(*OUTPUT_FORMATS["one logit"]), INPUTS, 2 * LABELS - 1)


TOKEN_IDS = np.random.default_rng(0).integers(1, 20, (130, 5))
TOKEN_LABELS = TOKEN_IDS[:, 0] % 2


class TokenClassifier(nn.Module):
    def __init__(self, width=2, activation=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(20, 6)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.classifier, self.activation = nn.Linear(6, width), activation

    def forward(self, input_ids, attention_mask=None):
        tokens = self.embedding(input_ids)
        if attention_mask is not None:
            tokens = tokens * attention_mask[..., None]
        return self.activation(self.classifier(self.second(self.first(tokens.mean(1)).tanh())))


def randomize_tensors(tensors):
    return [tensor.detach().normal_().numpy().copy() for tensor in tensors]


def compute_outputs(probe, arrays):
    return probe.load_model(arrays)(probe.inputs)[0]


@pytest.mark.parametrize(
    "inputs", [TOKEN_IDS, {"attention_mask": TOKEN_IDS > 5, "input_ids": torch.tensor(TOKEN_IDS)}]
)
def test_torch_probe_runs_token_ids_and_dictionaries_without_gradients(inputs):
    model = TokenClassifier()
    probe = torch_probe(model, inputs, TOKEN_LABELS)
    logits, backward = probe.load_model(randomize_tensors(model.parameters()))(probe.inputs)
    batch = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
    expected = model(**{name: torch.as_tensor(values) for name, values in batch.items()})
    assert logits == pytest.approx(expected.detach().numpy(), abs=1e-4)
    assert backward is None


def test_torch_probe_inverts_final_sigmoid_for_token_ids():
    model = TokenClassifier(1, torch.sigmoid)
    logits = compute_outputs(torch_probe(model, TOKEN_IDS, TOKEN_LABELS), get_arrays(model))
    expected = TokenClassifier(1)(torch.tensor(TOKEN_IDS)).detach().numpy()[:, 0]
    assert logits[:, 1] - logits[:, 0] == pytest.approx(expected, abs=1e-5)


def test_torch_probe_omits_gradient_if_model_detaches_inputs():
    model = Head(2, lambda z, x: z.detach())
    assert not torch_probe(model, INPUTS, LABELS).compute_signature(get_arrays(model))[1]


@pytest.mark.parametrize("output_format", ["one logit", "squeezed logit", "sigmoid"])
def test_torch_probe_computes_squared_error_for_regression(output_format):
    model, targets = Head(*OUTPUT_FORMATS[output_format]), INPUTS[:, 0].round()
    probe = torch_probe(model, INPUTS, targets, task="regression")
    expected = (model(torch.tensor(INPUTS)).detach().numpy().ravel() - targets) ** 2
    losses = probe.compute_losses(probe.load_model(get_arrays(model)))
    assert losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("source", ["array_names", "model names", "requires_grad", "shapes"])
def test_torch_probe_loads_parameter_subset(source):
    model = TokenClassifier()
    names = ["classifier.weight", "classifier.bias"] if source == "shapes" else ["second.weight"]
    for name, parameter in model.named_parameters():
        parameter.requires_grad = source != "requires_grad" or name in names
    array_names = names if source == "array_names" else None
    probe = torch_probe(model, TOKEN_IDS, TOKEN_LABELS, array_names=array_names)
    arrays = randomize_tensors(model.get_parameter(name) for name in names)
    probe.check_model(Layout(arrays, names if source == "model names" else None))
    expected = model(torch.tensor(TOKEN_IDS)).detach().numpy()
    assert compute_outputs(probe, arrays) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("has_array_names", [False, True])
def test_torch_probe_loads_peft_adapter_state(has_array_names):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["second"], modules_to_save=["classifier"])
    model = peft.get_peft_model(TokenClassifier(), config)
    state = peft.get_peft_model_state_dict(model)
    array_names = list(state) if has_array_names else None
    probe = torch_probe(model, TOKEN_IDS, TOKEN_LABELS, array_names=array_names)
    state = {name: torch.randn_like(tensor) for name, tensor in state.items()}
    arrays = [tensor.numpy().copy() for tensor in state.values()]
    peft.set_peft_model_state_dict(model, state)
    expected = model(torch.tensor(TOKEN_IDS)).detach().numpy()
    assert compute_outputs(probe, arrays) == pytest.approx(expected, abs=1e-4)


def test_torch_probe_copies_frozen_arrays_once(monkeypatch):
    model = TokenClassifier()
    probe = torch_probe(model, TOKEN_IDS, TOKEN_LABELS)
    *frozen, bias = get_arrays(model)
    frozen = [np.frombuffer(array.tobytes(), "f").reshape(array.shape) for array in frozen]
    before = compute_outputs(probe, [*frozen, bias])
    copied_shapes, copy = [], torch.Tensor.copy_

    def record_copy(tensor, values):
        copied_shapes.append(tuple(tensor.shape))
        return copy(tensor, values)

    monkeypatch.setattr(torch.Tensor, "copy_", record_copy)
    bias += 1
    after = compute_outputs(probe, [*(array[:] for array in frozen), bias])
    assert copied_shapes == [(2,)]
    assert after == pytest.approx(before + 1, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"array_names": ["classifier.weigth"]}, "Did you mean 'classifier.weight'"),
        ({"inputs": TOKEN_IDS.astype("f")}, r"failed on a batch.*\(2, 5\) and dtype float32"),
        ({"inputs": {"tokens": TOKEN_IDS}}, "failed on a batch with tokens"),
        ({"inputs": {"input_ids": TOKEN_IDS[:9]}}, r"9 inputs\['input_ids'\] and 130 labels"),
        ({"inputs": ["a sentence"] * 130}, "numeric NumPy array"),
        ({"labels": TOKEN_LABELS + 0.5}, 'pass task="regression"'),
        ({"task": "regression"}, r"1 regression targets.*shapes \[\(2, 2\)\]"),
        ({"task": "ranking"}, "not 'ranking'"),
    ],
)
def test_torch_probe_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        torch_probe(TokenClassifier(), **{"inputs": TOKEN_IDS, "labels": TOKEN_LABELS} | arguments)


def test_torch_probe_rejects_ambiguous_subset():
    probe = torch_probe(TokenClassifier(), TOKEN_IDS, TOKEN_LABELS)
    with pytest.raises(ValueError, match="list its keys in array_names"):
        probe.check_model(Layout([np.zeros((6, 6), "f")]))
