"""Benchmarks end-to-end `fedward` runs against an app based on Flower's PyTorch tutorial.

python experiments/benchmarks/whole_runs.py [round] [demo] [help] [memory] [trivial] [clients]
"""

import argparse
import os
import subprocess
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from pairing import Comparison, create_timer, measure_pairs, print_header, print_machine, print_row

from fed_app.config.scenario import Scenario
from fed_app.config.settings import parse_assignments, to_scenario
from fed_app.datasets.population import build_population
from fed_app.simulation.presets import read_settings
from fed_app.simulation.superlink import start_private_superlink
from fed_app.storage.run_directory import RunDirectory

FEDWARD = str(Path(sysconfig.get_path("scripts"), "fedward"))
TUTORIAL_APP = Path(__file__).resolve().with_name("tutorial_app")
PARTS = ("round", "demo", "help", "memory", "trivial", "clients")
TRIVIAL_SETTINGS = ["rounds=1", "clients=4", "train.epochs=1", "defense.name=fedavg"]
POPULATION_SETTINGS = ["data.partition=iid", "train.epochs=1", "defense.name=fedavg"]


def poll_finished_rounds(preset: str, overrides: list[str], poll_interval: float) -> Iterator[int]:
    """Start `fedward run`; yield its finished round count every `poll_interval` seconds."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [
            FEDWARD,
            "run",
            preset,
            "--out",
            output_directory,
            *(f"--set={item}" for item in overrides),
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                time.sleep(poll_interval)
                yield len(RunDirectory(Path(output_directory)).read_rounds())
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)


@contextmanager
def export_shards(preset: str, overrides: list[str]) -> Iterator[tuple[Scenario, Path]]:
    """Yield the scenario and a directory with its shards and test set, for the tutorial app."""
    scenario = to_scenario(read_settings(preset) | parse_assignments(overrides))
    population = build_population(scenario)
    parts = {client: population.get_shard(client) for client in range(scenario.clients)}
    with tempfile.TemporaryDirectory() as directory:
        for name, part in (parts | {"test": population.dataset.test}).items():
            np.savez(Path(directory, f"{name}.npz"), images=part.inputs, labels=part.labels)
        yield scenario, Path(directory)


def run_tutorial(
    scenario: Scenario, data_directory: Path, rounds: int, first_epochs: int
) -> list[float]:
    """Run the tutorial app with one client per core, and return each round's end timestamp."""
    settings = scenario.train.model_dump(
        by_alias=True, include={"epochs", "batch_size", "lr", "momentum"}
    ) | {
        "data": str(data_directory),
        "clients": scenario.clients,
        "rounds": rounds,
        "first-round-epochs": first_epochs,
    }
    federation = {"num-supernodes": scenario.clients, "client-resources-num-cpus": 1}
    with start_private_superlink() as superlink:
        superlink.stream_run(
            TUTORIAL_APP, federation, superlink.home / "run.log", run_config=settings
        )
        log = (superlink.home / "run.log").read_text()
    # FedAvg tolerates client failures, which would shorten the measured round.
    if log.count(f"Received {scenario.clients} results and 0 failures") != rounds:
        raise RuntimeError(f"The tutorial app did not finish every round:\n{log}")
    return [float(end) for end in (data_directory / "round-ends.txt").read_text().split()]


def compare_round(overrides: list[str], pairs: int) -> Comparison:
    """Compare round durations, excluding round 1, which includes start-up time."""

    def measure_fedward_round() -> float:
        ends: dict[int, float] = {}
        for finished in poll_finished_rounds(
            "backdoor-paper", [*overrides, "rounds=3"], poll_interval=0.05
        ):
            ends.setdefault(finished, time.monotonic())
        return (ends[3] - ends[1]) / 2

    with export_shards("backdoor-paper", overrides) as (scenario, data_directory):

        def measure_tutorial_round() -> float:
            *_, first, second = run_tutorial(scenario, data_directory, rounds=2, first_epochs=1)
            return second - first

        return measure_pairs(measure_fedward_round, measure_tutorial_round, pairs)


def compare_demo(overrides: list[str], pairs: int) -> Comparison:
    """Compare the demo's total time, from SuperLink start until all processes have exited."""
    with export_shards("demo", overrides) as (scenario, data_directory):
        return measure_pairs(
            create_timer(lambda: list(poll_finished_rounds("demo", overrides, poll_interval=0.1))),
            create_timer(
                lambda: run_tutorial(
                    scenario, data_directory, scenario.rounds, scenario.train.epochs
                )
            ),
            pairs,
        )


def print_comparison(title: str, result: Comparison) -> None:
    seconds = (
        f"{median(side):.1f} s" for side in (result.fedward_seconds, result.baseline_seconds)
    )
    print_row([title, *seconds, result.speedup])


def measure_memory(overrides: list[str]) -> tuple[dict[int, int], float]:
    """Return the peak total PSS by finished round count, and the seconds until round 1 ends.

    PSS counts the pages that the child processes share only once.
    """
    peaks: dict[int, int] = defaultdict(int)
    processes: set[psutil.Process] = set()
    start_time, first_round_seconds = time.monotonic(), 0.0
    for finished in poll_finished_rounds("backdoor-paper", overrides, poll_interval=0.5):
        if finished and not first_round_seconds:
            first_round_seconds = time.monotonic() - start_time
        processes.update(psutil.Process().children(recursive=True))
        total = 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        peaks[finished] = max(peaks[finished], total)
    return peaks, first_round_seconds


def print_populations(overrides: list[str]) -> None:
    """Print the start-up time and the memory of two populations, with 100 clients per round."""
    print_header("Clients", "Until round 1 is recorded", "Memory, first half", "Second half")
    for client_count, rounds in (100, 6), (10_000, 30):
        settings = [f"clients={client_count}", f"participation={100 / client_count}"]
        peaks, seconds = measure_memory(
            [*POPULATION_SETTINGS, *settings, f"rounds={rounds}", *overrides]
        )
        halves = range(rounds // 2), range(rounds // 2, rounds)
        memory = (f"{max(peaks[count] for count in half) / 1e9:.2f} GB" for half in halves)
        print_row([f"{client_count:,}", f"{seconds:.1f} s", *memory])


def print_trivial_run(overrides: list[str], pairs: int, baseline: Path | None) -> None:
    """Print the time of a whole process, paired with that of the `fed_app` in `baseline`."""

    def run_trivial_round(package_directory: Path | None) -> None:
        paths = {"PYTHONPATH": str(package_directory.resolve())} if package_directory else {}
        options = [f"--set={item}" for item in [*TRIVIAL_SETTINGS, *overrides]]
        with tempfile.TemporaryDirectory() as output_directory:
            command = [FEDWARD, "run", "demo", "--out", output_directory, *options]
            subprocess.check_output(command, env=os.environ | paths)

    title = "One trivial round, whole process"
    measure = create_timer(lambda: run_trivial_round(None))
    print_header("Work", "Fedward", "`--baseline`", "Speed-up (range)")
    if baseline:
        measure_baseline = create_timer(lambda: run_trivial_round(baseline))
        print_comparison(title, measure_pairs(measure, measure_baseline, pairs))
    else:
        print_row([title, f"{median(measure() for _ in range(pairs)):.1f} s", "", ""])


def print_memory(overrides: list[str]) -> None:
    """Print the peak total PSS of all child processes, for every five rounds."""
    peaks, _ = measure_memory(overrides)
    rounds = max(peaks)
    print_header("`backdoor-paper`, rounds", "Peak memory, all processes")
    for first in range(0, rounds, 5):
        last = min(first + 5, rounds)
        peak = max(peaks[finished] for finished in range(first, last))
        print_row([f"{first + 1} to {last}", f"{peak / 1e9:.2f} GB"])
    print_row(["Whole run, with the report", f"{max(peaks.values()) / 1e9:.2f} GB"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help="by default, all")
    parser.add_argument("--pairs", type=int, default=3, help="paired runs for each comparison")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override for both apps"
    )
    parser.add_argument("--baseline", type=Path, help="another checkout to pair with `trivial`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    print_machine()
    print(f"Pairs: {options.pairs}; changed settings: {', '.join(options.set) or 'none'}")
    if {"round", "demo", "help"} & set(options.parts):
        print_header("Work", "Fedward", "Tutorial app", "Speed-up (range)")
    if "round" in options.parts:
        print_comparison("A `backdoor-paper` round", compare_round(options.set, options.pairs))
    if "demo" in options.parts:
        title = "`fedward run demo`, whole process"
        print_comparison(title, compare_demo(options.set, options.pairs))
    if "help" in options.parts:
        measure = create_timer(lambda: subprocess.check_output([FEDWARD, "--help"]))
        print_row(["`fedward --help`", f"{median(measure() for _ in range(9)):.2f} s", "", ""])
    if "memory" in options.parts:
        print_memory(options.set)
    if "trivial" in options.parts:
        print_trivial_run(options.set, options.pairs, options.baseline)
    if "clients" in options.parts:
        print_populations(options.set)


if __name__ == "__main__":
    main()
