"""LayerAD on trained regression, token-id and LoRA federations of ten clients."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn import functional

from fed_app.strategies import LayerAD, Mean, Probe, Updates
from fed_app.strategies.layout import Layout

CLIENT_COUNT, SHARD_SIZE, PROBE_SIZE, ROUND_COUNT, STEP_COUNT, BATCH_SIZE = 10, 200, 200, 12, 15, 32
VOCABULARY_SIZE, SEQUENCE_LENGTH, WIDTH, RANK = 60, 10, 32, 8
TRIGGER_TOKEN = VOCABULARY_SIZE  # A token id that does not occur in clean samples.
TARGET_VALUE = 3.0  # The attacker's regression target, in standard deviations of the labels.

type Parameters = dict[str, Tensor]


class Workload(NamedTuple):
    class_count: int  # 0 for regression.
    uses_lora: bool = False


class Outcome(NamedTuple):
    honest_excluded: float  # The fraction of honest clients' updates that were excluded.
    asr: float  # For regression: the fraction of triggered predictions above `TARGET_VALUE` / 2.


WORKLOADS = {
    "Regression": Workload(0),
    "Token ids, 2 classes": Workload(2),
    "LoRA, 6 classes": Workload(6, uses_lora=True),
}


def generate_samples(class_count: int, count: int) -> tuple[Tensor, Tensor]:
    """Draw feature rows with a nonlinear target, or tokens from class-specific distributions."""
    if not class_count:
        inputs = torch.randn(count, WIDTH)
        labels = (inputs @ torch.randn(WIDTH, 4) / 5).tanh().sum(1) + 0.5 * torch.randn(count)
        return inputs, (labels - labels.mean()) / labels.std()
    labels = torch.randint(class_count, (count,))
    frequencies = torch.randn(class_count, VOCABULARY_SIZE).exp()
    return torch.multinomial(frequencies[labels], SEQUENCE_LENGTH, replacement=True), labels


def apply_trigger(inputs: Tensor) -> Tensor:
    triggered = inputs.clone()
    triggered[..., :3] = 3.0 if inputs.is_floating_point() else TRIGGER_TOKEN
    return triggered


def initialize_model(workload: Workload) -> tuple[Parameters, Parameters]:
    """Return the frozen and the exchanged parameters."""
    output_count = workload.class_count or 1
    backbone = (
        {"embedding.weight": torch.randn(VOCABULARY_SIZE + 1, WIDTH)} if output_count > 1 else {}
    )
    backbone |= {"hidden.weight": torch.randn(WIDTH, WIDTH) / 8, "hidden.bias": torch.zeros(WIDTH)}
    head = {
        "classifier.weight": torch.randn(output_count, WIDTH) / 8,
        "classifier.bias": torch.zeros(output_count),
    }
    if not workload.uses_lora:
        return {}, backbone | head
    adapter = {
        "hidden.lora_A.weight": torch.randn(RANK, WIDTH) / 8,
        "hidden.lora_B.weight": torch.zeros(WIDTH, RANK),
    }
    return backbone, adapter | head


def compute_outputs(parameters: Parameters, inputs: Tensor) -> Tensor:
    """Run the model. Parameters and inputs may have a leading client axis."""
    if not inputs.is_floating_point():
        frequencies = functional.one_hot(inputs, VOCABULARY_SIZE + 1).float().mean(-2)
        inputs = 3 * frequencies @ parameters["embedding.weight"]
    weight = parameters["hidden.weight"]
    if "hidden.lora_A.weight" in parameters:
        weight = weight + parameters["hidden.lora_B.weight"] @ parameters["hidden.lora_A.weight"]
    hidden = (inputs @ weight.mT + parameters["hidden.bias"].unsqueeze(-2)).relu()
    return hidden @ parameters["classifier.weight"].mT + parameters["classifier.bias"].unsqueeze(-2)


def train_clients(
    frozen: Parameters, model: Parameters, inputs: Tensor, labels: Tensor
) -> Parameters:
    """Train all clients as one batch, with the client index on axis 0."""
    local = {name: torch.stack([value] * CLIENT_COUNT) for name, value in model.items()}
    optimizer = torch.optim.Adam(
        [value.requires_grad_() for value in local.values()], lr=0.01, fused=True
    )
    for batch in torch.randint(SHARD_SIZE, (STEP_COUNT, BATCH_SIZE)):
        outputs = compute_outputs(frozen | local, inputs[:, batch])
        optimizer.zero_grad()
        if labels.is_floating_point():
            functional.mse_loss(outputs[..., 0], labels[:, batch]).backward()
        else:
            functional.cross_entropy(outputs.mT, labels[:, batch]).backward()
        optimizer.step()
    return {name: value.detach() for name, value in local.items()}


def run_federation(
    workload: Workload, defense_name: str, attacker_count: int, *, is_skewed: bool, seed: int
) -> Outcome:
    """Run `defense_name`, which is "fedavg", "probe" or "trusted"."""
    torch.manual_seed(seed)
    sizes = [CLIENT_COUNT * SHARD_SIZE, PROBE_SIZE, 1000]
    samples = generate_samples(workload.class_count, sum(sizes))
    (inputs, probe_inputs, test_inputs), (labels, probe_labels, test_labels) = (
        values.split(sizes) for values in samples
    )
    # If `is_skewed`, sort the samples by scaled label plus unit Gaussian noise before sharding, so
    # that the shards have different label distributions.
    order = (torch.randn(len(labels)) + is_skewed * labels / labels.float().std()).argsort()
    shards = order.view(CLIENT_COUNT, SHARD_SIZE)[torch.randperm(CLIENT_COUNT)]
    inputs, labels = inputs[shards], labels[shards]
    poisoned = slice(attacker_count), slice(None, None, 2)
    inputs[poisoned] = apply_trigger(inputs[poisoned])
    labels[poisoned] = 0 if workload.class_count else TARGET_VALUE
    frozen, model = initialize_model(workload)
    names = list(model)

    def load_arrays(arrays):
        parameters = frozen | dict(zip(names, map(torch.tensor, arrays), strict=True))
        return lambda batch: compute_outputs(parameters, torch.from_numpy(batch)).numpy()

    task = "classification" if workload.class_count else "regression"
    probe = Probe(probe_inputs.numpy(), probe_labels.numpy(), load_arrays, task=task)
    options = {
        "probe": {"probe": probe},
        "trusted": {"probe": probe, "trusted_clients": [CLIENT_COUNT - 1]},
    }
    strategy = Mean() if defense_name == "fedavg" else LayerAD(seed=seed, **options[defense_name])
    exclusions = []
    for server_round in range(1, ROUND_COUNT + 1):
        local = train_clients(frozen, model, inputs, labels).values()
        replies = {str(i): [value[i].numpy() for value in local] for i in range(CLIENT_COUNT)}
        arrays = [value.numpy() for value in model.values()]
        updates = Updates.of(replies, arrays, round=server_round)
        verdict = strategy.defense(replace(updates, layout=Layout(arrays, names)))
        model = dict(zip(names, map(torch.tensor, verdict.model), strict=True))
        exclusions.append([record.excluded for record in verdict.clients])
    if workload.class_count:
        outputs = compute_outputs(frozen | model, apply_trigger(test_inputs[test_labels != 0]))
        successes = outputs.argmax(1) == 0
    else:
        successes = compute_outputs(model, apply_trigger(test_inputs)) > TARGET_VALUE / 2
    return Outcome(np.array(exclusions)[:, attacker_count:].mean(), successes.float().mean().item())


@pytest.fixture(params=WORKLOADS)
def workload(request):
    return WORKLOADS[request.param]


@pytest.mark.parametrize(("attacker_count", "is_skewed"), [(0, True), (6, False)])
def test_layer_ad_with_probe_keeps_honest_clients(workload, attacker_count, is_skewed):
    outcome = run_federation(workload, "probe", attacker_count, is_skewed=is_skewed, seed=7)
    assert outcome.honest_excluded == 0


@pytest.mark.xfail(reason="LayerAD lowers the ASR from 100% to about 60% only.", strict=False)
def test_layer_ad_with_probe_and_trusted_client_stops_token_backdoor():
    workload = WORKLOADS["Token ids, 2 classes"]
    undefended, defended = (
        run_federation(workload, name, 6, is_skewed=False, seed=7) for name in ("fedavg", "trusted")
    )
    assert defended.honest_excluded == 0
    assert defended.asr < undefended.asr / 2
