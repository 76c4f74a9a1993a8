"""Checks a simulation on a Ray cluster of two network namespaces against one on a single host.

Run as root. Each host has one worker. The cluster requires a token.
"""

import argparse
import os
import secrets
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "examples" / "deployment"))

import torch  # noqa: E402
from checks import Checks, run_checks  # noqa: E402
from counting_model import BATCH_SIZES_PATH  # noqa: E402
from fleet import TIMEOUT_SECONDS, Daemon, Host  # noqa: E402
from namespaces import Network, count_unroutable_destinations, create_network, run_on_host  # noqa: E402

from fed_app.errors import FedwardError  # noqa: E402
from fed_app.storage.run_directory import CLIENTS_FILE, MODEL_FILE, RunDirectory  # noqa: E402

RAY_PORT = 6379
# `ray start` with a fixed IP address. In its multi-node mode, Ray otherwise looks up the route to a
# public address, even with --node-ip-address. Child processes get the address from their parent.
RAY_START_SCRIPT = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import start

address, *options = sys.argv[1:]
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda _: address
start([f"--node-ip-address={address}", *options])
"""


def start_ray(
    network: Network, name: str, host: Host, environment: Mapping[str, str], *options: str
) -> None:
    """Start a Ray node with one CPU on `host`, and wait until it has joined the cluster."""
    command = [sys.executable, "-c", RAY_START_SCRIPT, host.address, "--block", "--num-cpus=1"]
    daemon = Daemon(
        network.directory, name, [*host.command_prefix, *command, *options], environment
    )
    network.cleanup.callback(daemon.kill)
    daemon.wait_for_log("Ray runtime started")


def run_simulation(
    network: Network, host: Host, environment: Mapping[str, str], rounds: int, output_path: Path
) -> RunDirectory:
    """Run the `demo` preset on `host`, and return its finished run directory."""
    command = [
        *("fedward", "run", "demo", "--out", str(output_path), "--set", f"rounds={rounds}"),
        *("--set", "model.name=counting_model:build_model"),
    ]
    launcher = Daemon(
        network.directory, output_path.name, [*host.command_prefix, *command], environment
    )
    network.cleanup.callback(launcher.kill)
    try:
        launcher.watchdog.wait(rounds * TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        launcher.kill()
    run_directory = RunDirectory(output_path)
    if not run_directory.finished:
        raise FedwardError(f"The run in {output_path} did not finish:\n{launcher.log}")
    return run_directory


def count_trained_samples(host: Host) -> int:
    """Return the total size of the training batches that `counting_model` recorded on `host`."""
    return sum(map(int, run_on_host(host, "cat", str(BATCH_SIZES_PATH)).stdout.split()))


def check_cluster(options: argparse.Namespace) -> Checks:
    """Run one scenario with and without a cluster, and compare the results."""
    with create_network(options.out / "logs") as network:
        head, worker, single = map(network.add_host, ["head", "worker", "single"])
        import_paths = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])
        environment = {"PYTHONPATH": os.pathsep.join(import_paths), "RAY_ADDRESS": "local"}
        address = f"{head.address}:{RAY_PORT}"
        cluster_environment = environment | {
            "RAY_ADDRESS": address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": "/tmp",
            # Disables the route lookup that `RAY_START_SCRIPT` describes.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        head_options = "--head", f"--port={RAY_PORT}", "--include-dashboard=false"
        start_ray(network, "ray-head", head, cluster_environment, *head_options)
        start_ray(network, "ray-worker", worker, cluster_environment, f"--address={address}")
        runs = [
            run_simulation(network, host, variables, options.rounds, options.out / name)
            for name, host, variables in [
                ("two-hosts", head, cluster_environment),
                ("one-host", single, environment),
            ]
        ]
        head_count, worker_count, single_count = map(count_trained_samples, [head, worker, single])
        lookup_count = sum(map(count_unroutable_destinations, [head, worker, single]))

    yield (
        f"No host tried an address outside the network ({lookup_count} attempts)",
        not lookup_count,
    )
    yield (
        f"Both hosts trained: {head_count:,} samples on the head, {worker_count:,} on the worker",
        # The threshold excludes the few samples with which a process validates a custom model.
        min(head_count, worker_count) > single_count / 100,
    )
    cluster_model, single_model = (
        torch.load(run.path / MODEL_FILE, weights_only=True) for run in runs
    )
    yield (
        f"The model equals the single host's, which trained on {single_count:,}, bit for bit",
        all(torch.equal(cluster_model[name], tensor) for name, tensor in single_model.items()),
    )
    cluster_rows, single_rows = ((run.path / CLIENTS_FILE).read_bytes() for run in runs)
    yield f"The defense's decisions in {CLIENTS_FILE} are identical", cluster_rows == single_rows
    for run in runs:
        print(f"{run.path.name}: accuracy {run.read_summary()['accuracy']:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    run_checks(parser, check_cluster)
