"""Runs a deployment of six local SuperNodes, two of which are attackers."""

import argparse
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from fleet import Fleet, create_loopback_fleet

from fed_app.config.settings import to_scenario
from fed_app.datasets.population import Population, build_population
from fed_app.errors import FedwardError
from fed_app.evaluation.backdoor import BackdoorTest
from fed_app.models.building import build_model
from fed_app.reporting.summaries import describe_round
from fed_app.simulation.superlink import Settings
from fed_app.storage.run_directory import LOG_FILE, MODEL_FILE, REPORT_FILE, RunDirectory

# Used only to partition the dataset and select the attackers; not sent to the server.
POPULATION_SETTINGS = {"data.name": "fashion-mnist-sample", "clients": 6, "attack.share": 2 / 6}
ATTACK_SETTINGS = {"attack.name": "backdoor", "attack.trigger": "fixed", "attack.target": 8}


def prepare_node(fleet: Fleet, population: Population, index: int) -> Settings:
    """Write the data file of node `index`, and return its node config."""
    shard, path = population.get_shard(index), fleet.directory / f"node{index}.npz"
    np.savez(path, x=shard.inputs, y=shard.labels)
    return {"data.path": str(path), **(ATTACK_SETTINGS if index in population.attackers else {})}


def start_nodes(fleet: Fleet, population: Population) -> dict[str, str]:
    """Write each node's data file and key, start the nodes, and return roles by node id."""
    roles, nodes = {}, []
    for index in range(population.scenario.clients):
        name, shard = f"node{index}", population.get_shard(index)
        node_id, role = fleet.register_node(name), population.get_role(index, 1)
        nodes.append(fleet.start_node(name, prepare_node(fleet, population, index)))
        roles[node_id] = role
        print(f"Node {node_id:>20}: {role}, {len(shard)} samples")
    for node in nodes:
        node.wait_for_log("SuperNode ID")
    return roles


def prepare_server(fleet: Fleet, population: Population) -> Settings:
    """Write the server's anchor samples and test set, and return the run's settings."""
    anchor, dataset, path = population.anchor, population.dataset, fleet.directory / "server.npz"
    test = {"x_test": dataset.test.inputs, "y_test": dataset.test.labels}
    np.savez(path, x_train=anchor.inputs, y_train=anchor.labels, **test)
    return {
        "clients": population.scenario.clients,
        "round-timeout": 180.0,
        "data.name": "npz",
        "data.path": str(path),
        "data.classes": ",".join(dataset.classes),
        "data.shape": "x".join(map(str, dataset.shape)),
    }


def run_training(fleet: Fleet, settings: Settings, run_directory: RunDirectory) -> None:
    """Run the app with `settings`, and print each completed round's metrics."""
    run = fleet.start_run(fleet.app, {**settings, "out": str(run_directory.path)})
    printed_count, running = 0, True
    while running:
        time.sleep(0.2)
        running = run.poll() is None
        for row in run_directory.read_rounds()[printed_count:]:
            print(describe_round(row))
            printed_count += 1
    if not run_directory.finished:
        raise FedwardError(f"The run stopped:\n{fleet.run_log.read_text(errors='replace')}")
    shutil.copy(fleet.run_log, run_directory.path / LOG_FILE)


def print_outcome(
    run_directory: RunDirectory, population: Population, roles: dict[str, str]
) -> None:
    """Compare the defense's verdicts with the ground-truth `roles`."""
    rows = list(run_directory.read_clients(run_directory.read_summary()["round"]))
    for node, role in roles.items():
        rounds = [
            row["round"] for row in rows if (row["client"], row["excluded"]) == (node, "True")
        ]
        verdict = f"excluded in rounds {', '.join(rounds)}" if rounds else "never excluded"
        print(f"Node {node:>20}: {role}, {verdict}")
    dataset = population.dataset
    model = build_model(
        run_directory.scenario.model.name, dataset.shape, len(dataset.classes), seed=0
    )
    model.load_state_dict(torch.load(run_directory.path / MODEL_FILE, weights_only=True))
    test = dataset.test
    samples = torch.from_numpy(test.to_model_inputs()), torch.from_numpy(test.labels)
    backdoor = BackdoorTest(population.scenario, *samples, len(dataset.classes))
    print(f"Attack success on the final model: {backdoor.compute_success_rate(model):.1%}")
    print(f"Report: {run_directory.path / REPORT_FILE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--defense", default="layer-ad", help="such as fedavg, for no defense")
    parser.add_argument("--proxy", action="store_true", help="connect the nodes through nginx")
    default = time.strftime("runs/deployment_%Y-%m-%d_%H-%M-%S")
    parser.add_argument("--out", type=Path, default=default, help="a new directory for the results")
    options = parser.parse_args()
    run_directory = RunDirectory(options.out.expanduser().resolve())
    if run_directory.path.exists():
        parser.error(f"{run_directory.path} exists already")
    if options.proxy and not shutil.which("nginx"):
        parser.error("--proxy needs nginx on the PATH")
    cli_settings = {"rounds": options.rounds, "defense.name": options.defense}
    population = build_population(to_scenario(POPULATION_SETTINGS | ATTACK_SETTINGS | cli_settings))
    with create_loopback_fleet() as fleet:
        fleet.start_superlink()
        if options.proxy:
            fleet.start_proxy()
        print(f"The nodes connect to https://127.0.0.1:{fleet.fleet_port}")
        roles = start_nodes(fleet, population)
        run_training(fleet, {**prepare_server(fleet, population), **cli_settings}, run_directory)
    print_outcome(run_directory, population, roles)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except FedwardError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped.")
