import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from fed_app.attacks.bar_patterns import stamp_moving_bars
from fed_app.attacks.poisoning import Poisoning
from fed_app.config.components import MODELS
from fed_app.config.groups.train import Train
from fed_app.models.building import build_model, get_arrays, set_arrays
from fed_app.tasks.classification import ClassificationTask, compute_cross_entropy
from fed_app.training import precision
from fed_app.training.job import TrainingJob, UpdateConstraints
from fed_app.training.trainer import Trainer, train_model

SHAPE = (1, 8, 8)
OPTIONS = {"resnet18": {"width": 8}}
SETTINGS = {"epochs": 2, "batch_size": 8, "lr": 0.01, "momentum": 0.5, "precision": "float32"}


def make_shard(count=21):
    """Return noise images, in [0, 0.5] for class 0 and in [0.5, 1] for class 1."""
    labels = torch.arange(count) % 2
    noise = torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(0))
    return (noise + labels.view(-1, 1, 1, 1)) / 2, labels


@pytest.mark.parametrize("name", ["lenet", "resnet"])
@pytest.mark.parametrize(("momentum", "max_norm"), [(0.0, 0.0), (0.5, 0.0), (0.5, 0.1)])
def test_train_matches_torch_optim(name, momentum, max_norm):
    model = build_model(name, SHAPE, 2, seed=0)
    reference, batches = copy.deepcopy(model), []

    def record_batch(model, inputs, labels):
        batches.append((inputs, labels))
        return compute_cross_entropy(model, inputs, labels)

    settings = SETTINGS | {"momentum": momentum, "max_gradient_norm": max_norm}
    result = train_model(model, *make_shard(), **settings, seed=0, loss=record_batch)

    optimizer, totals = torch.optim.SGD(reference.parameters(), 0.01, momentum), []
    for inputs, labels in batches:
        optimizer.zero_grad()
        value = compute_cross_entropy(reference, inputs, labels)
        value.backward()
        if max_norm:
            assert nn.utils.clip_grad_norm_(reference.parameters(), max_norm) > max_norm
        optimizer.step()
        totals.append(value.item() * len(labels))
    assert [len(labels) for _, labels in batches] == [8, 8, 5] * 2
    assert not torch.equal(batches[0][0], batches[3][0])
    assert result == pytest.approx(sum(totals[3:]) / 21, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_train_fits_every_model_without_momentum(name):
    model, (inputs, labels) = build_model(name, SHAPE, 2, 0, OPTIONS.get(name)), make_shard(40)
    settings = SETTINGS | {"epochs": 10, "momentum": 0.0, "precision": "auto"}
    assert train_model(model, inputs, labels, **settings, seed=0) < 0.4
    assert torch.equal(model.eval()(inputs).argmax(1), labels)


@pytest.mark.parametrize("name", MODELS)
def test_train_result_depends_only_on_seed(name):
    model, (inputs, labels) = build_model(name, SHAPE, 2, 0, OPTIONS.get(name)), make_shard(9)
    start = get_arrays(model)

    def compute_noisy_loss(model, inputs, labels):
        return compute_cross_entropy(model, inputs + torch.rand_like(inputs) / 10, labels)

    def train_with_seed(seed):
        set_arrays(model, start)
        # Create stale gradients and advance the global random generator's state.
        compute_noisy_loss(model.eval(), inputs, labels).backward()
        state = torch.get_rng_state()
        poisoning = Poisoning(stamp_moving_bars, target=0, rate=0.5)
        train_model(
            model,
            inputs,
            labels,
            **SETTINGS,
            seed=seed,
            loss=compute_noisy_loss,
            transform=poisoning,
        )
        assert torch.equal(state, torch.get_rng_state())
        return b"".join(array.tobytes() for array in get_arrays(model))

    assert train_with_seed(1) != train_with_seed(2) == train_with_seed(2)
    torch.testing.assert_close((inputs, labels), make_shard(9), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("count", "batch_size", "sizes"),
    [(17, 8, [8, 9]), (18, 8, [8, 8, 2]), (16, 8, [8, 8]), (1, 8, [1]), (3, 1, [1, 1, 1])],
)
def test_train_merges_last_batch_of_size_1(count, batch_size, sizes):
    model, batch_sizes = build_model("mlp", SHAPE, 2, seed=0), []
    model.register_forward_hook(lambda model, inputs, logits: batch_sizes.append(len(logits)))
    train_model(model, *make_shard(count), **SETTINGS | {"batch_size": batch_size}, seed=0)
    assert batch_sizes == sizes * 2


def test_bfloat16_keeps_float32_weights_and_supports_no_grad_pass():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].bias.requires_grad_(False)
    weight, bias = get_arrays(model)

    def compute_checked_loss(model, inputs, labels):
        with torch.no_grad():
            assert model(inputs).dtype == torch.bfloat16
        return compute_cross_entropy(model, inputs, labels)

    train_model(
        model,
        *make_shard(),
        **SETTINGS | {"precision": "bfloat16"},
        seed=0,
        loss=compute_checked_loss,
    )
    new_weight, new_bias = get_arrays(model)
    assert new_weight.dtype == weight.dtype
    assert (new_weight != weight).any()
    assert (new_bias == bias).all()


@pytest.mark.parametrize("has_units", [False, True])
def test_auto_precision_selects_bfloat16_for_large_convolutions(monkeypatch, has_units):
    monkeypatch.setattr(precision, "has_bfloat16_units", lambda device: has_units)
    chosen = [
        name
        for name in MODELS
        if precision.uses_bfloat16("auto", build_model(name, SHAPE, 2, 0), torch.device("cpu"))
    ]
    assert chosen == (["nin", "resnet", "resnet18"] if has_units else [])


def test_train_does_not_import_compiler():
    code = f"""
import sys, torch
from fed_app.training.trainer import train_model
from fed_app.models.building import build_model
build_model("resnet18", {SHAPE}, 2, 0, {OPTIONS["resnet18"]})
model = build_model("lenet", {SHAPE}, 2, 0)
shard = torch.rand(2, *{SHAPE}), torch.arange(2)
for optimizer in "sgd", "adam", "adamw":
    train_model(model, *shard, **{SETTINGS}, seed=0, optimizer=optimizer, augmentation="crop-flip")
sys.exit(bool({{"torch._dynamo", "torchvision", "sympy"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["lenet", "resnet"])
def test_trainer_results_are_independent_of_job_order(name):
    model, task = build_model(name, SHAPE, 2, seed=0), ClassificationTask(2)
    global_arrays, (inputs, labels) = get_arrays(model), make_shard()
    job = TrainingJob(
        inputs=inputs, labels=labels, seed=0, settings=Train(epochs=1), loss=task.compute_loss
    )
    constraints = UpdateConstraints(reference_job=job, norm_limit=0.5, masked_fraction=0.1)
    jobs = [
        job,
        replace(job, labels=1 - labels, constraints=constraints),
        replace(job, skip_training=True, update_transform=torch.ones_like),
        replace(job, seed=1),
    ]

    def run_jobs(jobs):
        results = map(Trainer(model, task, global_arrays).run_job, jobs)
        return [b"".join(array.tobytes() for array in result.arrays) for result in results]

    expected = [run_jobs([each])[0] for each in jobs]
    assert len(set(expected)) == len(jobs)
    assert run_jobs(jobs) == run_jobs(jobs[::-1])[::-1] == expected
