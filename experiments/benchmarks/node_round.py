"""Benchmarks a round on a SuperNode against the client of Flower's PyTorch tutorial.

python experiments/benchmarks/node_round.py [round] [parts]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from pairing import print_header, print_machine, print_row

from fed_app.config.settings import to_scenario
from fed_app.datasets.loading import load_dataset
from fed_app.simulation.superlink import TELEMETRY_OFF_ENVIRONMENT

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "examples" / "deployment"))

from fleet import Daemon, Fleet, create_loopback_fleet  # noqa: E402

# The mean shard size of `backdoor-paper`. Fedward and the tutorial app both default to 10 epochs
# and a batch size of 64.
SAMPLES = 1200
SETTINGS = {
    "clients": 1,
    "min-replies": 1,
    "data.name": "npz",
    "data.classes": ",".join(map(str, range(10))),
    "data.shape": "1x28x28",
    "defense.name": "fedavg",
}

# Script with the steps that a node process runs per message. Each step prints its end timestamp.
STEPS = """
import json, sys, time
def print_step(step): print(step, time.perf_counter(), sep="\\t")
print_step("")
import flwr.supernode.cli; print_step("Importing Flower")
from fed_app.client_app import _import_deployed_client
_import_deployed_client(); print_step("Importing PyTorch and Fedward's client")
from fed_app.clients.deployed import DeployedNode
import numba; print_step("Importing Numba")
from fed_app.models.building import build_model, get_arrays
model = build_model("lenet", (1, 28, 28), 10, 0); print_step("Loading or compiling the kernels")
node = DeployedNode(1, {"data.path": sys.argv[1]})
scenario, dataset, task, model = node.load_resources({"scenario": sys.argv[2]})
print_step("Reading the data")
from fed_app.clients.training_client import TrainingClient
TrainingClient(model, task, dataset.train, scenario, 1).fit(get_arrays(model), {"round": 1})
print_step("Training")
"""


def write_data(directory: Path) -> None:
    """Write a node's shard and the server's test set, with the tutorial app's file names."""
    dataset = load_dataset("fashion-mnist-sample")
    for name, split in (
        ("0", dataset.train.take_samples(np.arange(SAMPLES))),
        ("test", dataset.test),
    ):
        np.savez(directory / f"{name}.npz", images=split.inputs, labels=split.labels)


def measure_round(node: Daemon, number: int) -> tuple[float, float, int]:
    """Return the seconds, CPU seconds and resident bytes between instruction and reply."""
    node.wait_for_log("Receiving: train", number)
    started = time.perf_counter()
    (superexec,) = psutil.Process(node.watchdog.pid).children()[0].children()
    usage = {}

    def has_replied() -> bool:
        for process in superexec.children():
            with suppress(psutil.NoSuchProcess):
                if memory := process.memory_info().rss:
                    usage[process.create_time()] = sum(process.cpu_times()[:2]), memory
        return node.log.count("Sent successfully") >= number

    node.wait_until(has_replied)
    # Use the latest process creation time, since `usage` can include the previous round's process.
    return time.perf_counter() - started, *usage[max(usage)]


def compare_rounds(fleet: Fleet, rounds: int) -> None:
    """Benchmark Fedward and the tutorial app on the same SuperNode and data file."""
    write_data(fleet.directory)
    fleet.start_superlink()
    fleet.register_node("node")
    node = fleet.start_node(
        "node", {"partition-id": 0, "data.path": str(fleet.directory / "0.npz")}
    )
    ours = {"data.path": str(fleet.directory / "test.npz"), "out": str(fleet.directory / "out")}
    sides = {
        "Fedward": (fleet.app, SETTINGS | ours),
        "The tutorial's": (HERE / "tutorial_app", {"clients": 1, "data": str(fleet.directory)}),
    }
    print_header("Client", "A round, median (range)", "CPU time", "Memory")
    for side, (name, (app, settings)) in enumerate(sides.items()):
        run = fleet.start_run(app, settings | {"rounds": rounds})
        measured = [measure_round(node, side * rounds + number + 1) for number in range(rounds)]
        run.wait()
        if "ERROR" in node.log:
            raise RuntimeError(f"A round failed:\n{node.log}")
        seconds, cpu, memory = zip(*measured, strict=True)
        spread = f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        print_row([name, spread, f"{median(cpu):.1f} s", f"{max(memory) / 1e6:.0f} MB"])


def time_steps(data: Path, cache: Path) -> dict[str, float]:
    scenario = to_scenario(SETTINGS | {"data.test-share": 0.0}).model_dump(by_alias=True)
    command = [sys.executable, "-c", STEPS, str(data), json.dumps(scenario)]
    environment = (
        os.environ
        | TELEMETRY_OFF_ENVIRONMENT
        | {"OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(cache)}
    )
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    steps, times = zip(*(line.split("\t") for line in lines), strict=True)
    return dict(zip(steps[1:], np.diff(np.array(times, float)), strict=True))


def print_parts(directory: Path) -> None:
    write_data(directory)
    first, later = (time_steps(directory / "0.npz", directory) for _ in range(2))
    print_header("Step of Fedward's client", "A node's first round ever", "Later rounds")
    for step in first:
        print_row([step, f"{first[step]:.2f} s", f"{later[step]:.2f} s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["round", "parts"], help="by default, both")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of each app")
    options = parser.parse_args()
    if not set(options.tables) <= {"round", "parts"}:
        parser.error("choose from round and parts")
    print_machine()
    if "round" in options.tables:
        with create_loopback_fleet() as fleet:
            compare_rounds(fleet, options.rounds)
    if "parts" in options.tables:
        with tempfile.TemporaryDirectory() as directory:
            print_parts(Path(directory))


if __name__ == "__main__":
    main()
