"""Times client training and input gradients against plain PyTorch, on one core.

python experiments/benchmarks/training.py
python experiments/benchmarks/training.py --tables workloads --cpu-time
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterable
from functools import cache, partial
from statistics import median

import plain
import torch
from pairing import (
    BenchmarkCase,
    Clock,
    add_clock_option,
    create_timer,
    measure_pairs,
    print_header,
    print_machine,
    print_row,
)
from torch import Tensor, nn
from torch.nn import functional
from tutorial_app.tutorial import task
from workload_cases import WORKLOADS, build_workload_case, count_text_round_bytes

from fed_app.attacks.bar_patterns import stamp_moving_bars
from fed_app.attacks.poisoning import Poisoning
from fed_app.config.groups.adversarial import Adversarial
from fed_app.datasets.dataset import Split
from fed_app.datasets.loading import load_dataset
from fed_app.models.building import build_model, get_arrays, set_arrays
from fed_app.training.adversarial_losses import build_adversarial_loss
from fed_app.training.precision import has_bfloat16_units
from fed_app.training.trainer import train_model

CPU = torch.device("cpu")
DATA = "fashion-mnist-sample"
# The mean shard size of backdoor-paper.
SHARD_SIZE = 1200
EPOCHS = 2
# The width of the CICMalDroid features.
FEATURE_COUNT = 98
TABLES = ("speed", "accuracy", "workloads", "adversarial")
SGD = {"lr": 0.01, "momentum": 0.5}


def to_tensors(split: Split) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(split.to_model_inputs()), torch.from_numpy(split.labels)


def build_model_pair(name: str, inputs: Tensor, seed: int = 0) -> tuple[nn.Module, nn.Module]:
    """Return Fedward's model and the baseline model, after checking that their logits match."""
    ours = build_model(name, tuple(inputs.shape[1:]), 10, seed)
    baseline_model = getattr(plain, f"build_{name}")(inputs.shape[1])
    set_arrays(baseline_model, get_arrays(ours))
    logits = [model.eval()(inputs[:4]) for model in (ours, baseline_model)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    return ours, baseline_model


def build_training_case(
    name: str,
    inputs: Tensor,
    labels: Tensor,
    batch_size: int,
    epochs: int = EPOCHS,
    **overrides: object,
) -> BenchmarkCase:
    model, baseline_model = build_model_pair(name, inputs)
    settings = SGD | {"epochs": epochs, "batch_size": batch_size}
    return BenchmarkCase(
        epochs * len(labels),
        partial(
            train_model,
            model,
            inputs,
            labels,
            **settings,
            **{"precision": "auto"} | overrides,
            seed=0,
        ),
        partial(plain.train_model, baseline_model, inputs, labels, **settings),
    )


def build_data_loader_case(shard: Split) -> BenchmarkCase:
    sample_count, ours, _ = build_training_case("lenet", *to_tensors(shard), 64)
    loader = task.make_loader(shard.inputs, shard.labels, 64, shuffle=True)
    return BenchmarkCase(
        sample_count, ours, partial(task.train_model, task.Net(), loader, EPOCHS, **SGD)
    )


def build_input_gradient_case(inputs: Tensor, labels: Tensor, steps: int = EPOCHS) -> BenchmarkCase:
    def compute_gradients(model: nn.Module) -> None:
        for batch, targets in zip(inputs.split(64), labels.split(64), strict=True):
            for _ in range(steps):
                batch = batch.detach().requires_grad_()
                torch.autograd.grad(functional.cross_entropy(model(batch), targets), batch)

    ours, baseline_model = build_model_pair("lenet", inputs)
    return BenchmarkCase(
        steps * len(labels),
        partial(compute_gradients, ours),
        partial(compute_gradients, baseline_model),
    )


@cache
def build_cases() -> dict[str, BenchmarkCase]:
    shard = load_dataset(DATA).train.take_samples(slice(SHARD_SIZE))
    inputs, labels = to_tensors(shard)
    padded = functional.pad(inputs, [2] * 4)
    lenet = partial(build_training_case, "lenet", inputs, labels)
    nin = partial(build_training_case, "nin", padded[:50], labels[:50], 10, epochs=1)
    rows = {
        "LeNet, batch 64": lenet(64),
        "LeNet, batch 64, poisoned": lenet(
            64, transform=Poisoning(stamp_moving_bars, target=8, rate=0.5)
        ),
        "LeNet, batch 64, against the tutorial's DataLoader loop": build_data_loader_case(shard),
        "LeNet input gradients, batch 64": build_input_gradient_case(inputs, labels),
        **{f"LeNet, batch {size}": lenet(size) for size in (10, 32, 128)},
        "LeNet, batch 64, 3×32×32": build_training_case(
            "lenet", padded.repeat(1, 3, 1, 1), labels, 64
        ),
        "NIN, batch 10": nin(),
    }
    if has_bfloat16_units(CPU):
        rows["NIN, batch 10, `train.precision=float32`"] = nin(precision="float32")
    return rows


@cache
def build_adversarial_cases() -> dict[str, BenchmarkCase]:
    """Compare PGD-10 with that on stock layers, and N-FGSM with PGD-10 on Fedward's layers."""
    images, labels = to_tensors(load_dataset(DATA).train.take_samples(slice(SHARD_SIZE)))
    rows = torch.rand(SHARD_SIZE, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
    mlp_pair = build_model("mlp", (FEATURE_COUNT,), 10, 0), plain.build_mlp(FEATURE_COUNT, 10)

    def bind_training(model: nn.Module, inputs: Tensor, loss_name: str) -> Callable[[], object]:
        loss = build_adversarial_loss(Adversarial(loss=loss_name))
        settings = SGD | {"epochs": 1, "batch_size": 64, "precision": "float32", "seed": 0}
        return partial(train_model, model, inputs, labels, **settings, loss=loss)

    cases = {}
    for name, inputs, (model, stock_model) in [
        ("LeNet", images, build_model_pair("lenet", images)),
        ("MLP", rows, mlp_pair),
    ]:
        pgd = bind_training(model, inputs, "min-max")
        cases[f"{name}, PGD-10, against stock layers"] = BenchmarkCase(
            SHARD_SIZE, pgd, bind_training(stock_model, inputs, "min-max")
        )
        cases[f"{name}, N-FGSM, against Fedward's PGD-10"] = BenchmarkCase(
            SHARD_SIZE, bind_training(model, inputs, "n-fgsm"), pgd
        )
    return cases


@cache
def build_case(title: str) -> BenchmarkCase:
    torch.set_num_threads(1)
    if title in WORKLOADS:
        return build_workload_case(title)
    return build_adversarial_cases().get(title) or build_cases()[title]


def count_samples(title: str) -> int:
    return build_case(title).sample_count


def time_case(title: str, side: str, clock: Clock) -> float:
    return create_timer(getattr(build_case(title), side), clock)()


def print_speeds(titles: Iterable[str], pairs: int, clock: Clock) -> None:
    """Time Fedward and the baseline in separate processes: Fedward reconfigures malloc."""
    print_header("Work", "Fedward, samples/s", "Baseline, samples/s", "Speed-up (range)")
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(1) as fedward, spawn.Pool(1) as baseline:
        for title in titles:
            sample_count = fedward.apply(count_samples, (title,))
            ours = partial(fedward.apply, time_case, (title, "ours", clock))
            theirs = partial(baseline.apply, time_case, (title, "theirs", clock))
            measure_pairs(ours, theirs, pairs=1)  # Warm-up, not measured.
            result = measure_pairs(ours, theirs, pairs)
            rates = (
                f"{sample_count / median(side):,.0f}"
                for side in (result.fedward_seconds, result.baseline_seconds)
            )
            print_row([title, *rates, result.speedup])


def print_accuracies(training_set: Split, test_set: Split) -> None:
    data, (inputs, labels) = to_tensors(training_set), to_tensors(test_set)
    settings = SGD | {"epochs": 10, "batch_size": 64}
    print_header("Seed", "Fedward's accuracy", "The plain loop's")
    for seed in 1, 2, 3:
        ours, baseline_model = build_model_pair("lenet", inputs, seed)
        train_model(ours, *data, **settings, precision="auto", seed=seed)
        torch.manual_seed(seed)
        plain.train_model(baseline_model, *data, **settings)
        hits = (model.eval()(inputs).argmax(1) == labels for model in (ours, baseline_model))
        print_row([seed, *(f"{hit.float().mean():.1%}" for hit in hits)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5, help="paired runs for each row")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    add_clock_option(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_machine()
    print(
        f"Vectors: {torch.backends.cpu.get_cpu_capability()}; "
        f"bfloat16 units: {has_bfloat16_units(CPU)}; "
        f"pairs: {options.pairs}; clock: {options.clock.__name__}"
    )
    if "speed" in options.tables:
        print_speeds(build_cases(), options.pairs, options.clock)
    if "accuracy" in options.tables:
        dataset = load_dataset(DATA)
        print_accuracies(dataset.train, dataset.test)
    if "adversarial" in options.tables:
        print_speeds(build_adversarial_cases(), options.pairs, options.clock)
    if "workloads" in options.tables:
        print_speeds(WORKLOADS, options.pairs, options.clock)
        reply_bytes, model_bytes = count_text_round_bytes()
        print(
            f"\nA text round moves {reply_bytes:,} bytes to and from each client, which is "
            f"{reply_bytes / model_bytes:.2%} of the whole model's {model_bytes:,}."
        )


if __name__ == "__main__":
    main()
