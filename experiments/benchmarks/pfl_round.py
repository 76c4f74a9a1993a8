"""Times a round of pfl-research's CIFAR-10 benchmark, or of `backdoor-paper`, in Fedward and pfl.

PYTHONPATH=PFL_DIRECTORY python experiments/benchmarks/pfl_round.py CIFAR10.npz [CASE...]
"""

import argparse
import asyncio
import os
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from pairing import measure_pairs, print_header, print_machine, print_row
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl_cnn import build_cnn
from plain import build_lenet
from torch import Tensor, nn

from fed_app.config.scenario import Scenario
from fed_app.config.settings import to_scenario
from fed_app.datasets.population import build_population
from fed_app.simulation.presets import read_settings
from fed_app.storage.run_directory import RunDirectory

FEDWARD = str(Path(sysconfig.get_path("scripts"), "fedward"))
SETTINGS = {
    "clients": 1000,
    "participation": 0.05,
    "device": "cpu",
    "evaluation-interval": 10_000,
    "data.name": "npz",
    "data.partition": "iid",
    "train.epochs": 1,
    "train.batch-size": 10,
    "train.momentum": 0.0,
    "train.precision": "float32",
    "attack.share": 0.0,
    "defense.name": "fedavg",
    "defense.anchor-samples": 0,
}
# Fedward evaluates the final model, after the timed rounds. A small test set keeps that short.
TEST_SAMPLE_COUNT = 100


class RoundCase(NamedTuple):
    """A model as Fedward's `model.name` and in stock layers, and the rounds that a run times.

    Without a `preset`, the scenario is `SETTINGS`. Fedward's first round is never timed.
    """

    model_name: str
    build_network: Callable[[], nn.Module]
    round_count: int
    pfl_warm_up_rounds: int = 1
    preset: str | None = None


CASES = {
    "lenet": RoundCase("lenet", partial(build_lenet, 3), 10),
    "cnn": RoundCase("pfl_cnn:build_cnn", partial(build_cnn, (3, 32, 32), 10), 1),
    # A round takes pfl about a minute, so the trial of thread counts is its only warm-up.
    "backdoor-paper": RoundCase("lenet", partial(build_lenet, 1), 1, 0, "backdoor-paper"),
}
# The clients in the trial of each thread count, which runs one epoch.
TRIAL_CLIENT_COUNT = 10


class PflModule(nn.Module):
    """Gives `network` the two methods that pfl requires."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(inputs), labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Weighted]:
        """Run no forward pass: pfl calls this in its first round, whatever the frequency."""
        return {"samples": Weighted.from_unweighted(len(labels))}


class RoundTimer(TrainingProcessCallback):
    """Records the start time of training and the end time of each round."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_train_begin(self, **kwargs: Any) -> Metrics:
        self.timestamps.append(time.perf_counter())
        return Metrics()

    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        self.timestamps.append(time.perf_counter())
        return False, Metrics()


def load_shards(scenario: Scenario) -> dict[int, list[Tensor]]:
    """Return each of Fedward's shards as float32 inputs and labels."""
    shards = map(build_population(scenario).get_shard, range(scenario.clients))
    return {
        client: [torch.from_numpy(shard.to_model_inputs()), torch.from_numpy(shard.labels)]
        for client, shard in enumerate(shards)
    }


def measure_pfl_round(
    scenario: Scenario, shards: dict[int, list[Tensor]], case: RoundCase, thread_count: int
) -> float:
    """Return pfl's mean seconds per round, after its warm-up rounds."""
    torch.set_num_threads(thread_count)
    module, timer = PflModule(case.build_network()), RoundTimer()
    # With full participation, "random" would draw some clients twice and others never.
    sampler = "minimize_reuse" if scenario.participation == 1 else "random"
    dataset = FederatedDataset.from_slices(shards, get_user_sampler(sampler, list(shards)))
    local_optimizer = partial(torch.optim.SGD, momentum=scenario.train.momentum)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=case.pfl_warm_up_rounds + case.round_count,
            evaluation_frequency=SETTINGS["evaluation-interval"],
            train_cohort_size=scenario.count_clients(scenario.participation),
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(training_data=dataset, val_data=None),
        model=PyTorchModel(module, local_optimizer, torch.optim.SGD(module.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=scenario.train.epochs,
            local_learning_rate=scenario.train.lr,
            local_batch_size=scenario.train.batch_size,
        ),
        callbacks=[timer],
        send_metrics_to_platform=False,
    )
    return (timer.timestamps[-1] - timer.timestamps[case.pfl_warm_up_rounds]) / case.round_count


def measure_fedward_round(settings: dict[str, Any], case: RoundCase) -> float:
    """Return the mean of `seconds` in `rounds.csv`, after one warm-up round.

    A round's `seconds` include writing the previous round's results and checkpoint.
    """
    settings = settings | {"model.name": case.model_name, "rounds": case.round_count + 1}
    with tempfile.TemporaryDirectory() as output_directory:
        overrides = [f"--set={key}={value}" for key, value in settings.items()]
        command = [FEDWARD, "run", case.preset or "demo", "--out", output_directory, *overrides]
        # `pfl_cnn` is imported from the working directory.
        subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL, check=True)
        rows = RunDirectory(Path(output_directory)).read_rounds()
    return fmean(row["seconds"] for row in rows[1:])


def select_thread_count(
    scenario: Scenario, shards: dict[int, list[Tensor]], case: RoundCase
) -> int:
    """Return the thread count at which pfl trains the first clients fastest."""
    core_count = os.process_cpu_count() or 1
    thread_counts = sorted({core_count, *(2**power for power in range(core_count.bit_length()))})
    train = scenario.train.model_copy(update={"epochs": 1})
    changes = {"clients": TRIAL_CLIENT_COUNT, "participation": 1.0, "train": train}
    trial_shards = {client: shards[client] for client in range(TRIAL_CLIENT_COUNT)}
    trial_case = case._replace(pfl_warm_up_rounds=1)
    return min(
        thread_counts,
        key=partial(
            measure_pfl_round, scenario.model_copy(update=changes), trial_shards, trial_case
        ),
    )


def print_comparisons(data_path: Path, names: list[str], pairs: int) -> None:
    print_header("Case", "Fedward", "pfl", "pfl's threads", "Speed-up (range)")
    for name in names:
        case = CASES[name]
        settings = {"device": "cpu"} if case.preset else SETTINGS | {"data.path": str(data_path)}
        scenario = to_scenario(read_settings(case.preset or "demo") | settings)
        shards = load_shards(scenario)
        thread_count = select_thread_count(scenario, shards, case)
        result = measure_pairs(
            partial(measure_fedward_round, settings, case),
            partial(measure_pfl_round, scenario, shards, case, thread_count),
            pairs,
        )
        sides = result.fedward_seconds, result.baseline_seconds
        print_row(
            [name, *(f"{median(side):.3f} s" for side in sides), thread_count, result.speedup]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10 as x_train, y_train, x_test and y_test")
    parser.add_argument("cases", nargs="*", choices=CASES, help="by default, all")
    parser.add_argument("--pairs", type=int, default=3, help="paired runs for each case")
    options = parser.parse_args()
    print_machine()
    print(f"pfl {version('pfl')}; pairs: {options.pairs}")
    # pfl calls `asyncio.get_event_loop()`, which creates no loop since Python 3.14.
    asyncio.set_event_loop(asyncio.new_event_loop())
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "cifar10.npz")
        with np.load(options.data) as arrays:
            test = {key: arrays[key][:TEST_SAMPLE_COUNT] for key in ("x_test", "y_test")}
            np.savez(data_path, x_train=arrays["x_train"], y_train=arrays["y_train"], **test)
        print_comparisons(data_path, options.cases or list(CASES), options.pairs)


if __name__ == "__main__":
    main()
