"""Checks a deployment with a network namespace per host, under packet loss and a partition.

Run as root. Round 1 has every node. The partition starts in round 2 and heals in round 3, or when
the server lacks a quorum. The later rounds must have every node again.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "deployment"))

from checks import Checks, run_checks
from fleet import Daemon, Fleet, Host
from namespaces import Network, create_network, run_on_host
from run import prepare_node, prepare_server

from fed_app.config.settings import to_scenario
from fed_app.datasets.population import Population, build_population
from fed_app.errors import FedwardError
from fed_app.simulation.superlink import Settings
from fed_app.storage.decision_log import NO_REPLY, OFFLINE
from fed_app.storage.run_directory import RunDirectory

PARTITION_ROUND = 2
ROUND_TIMEOUT_SECONDS = 600.0
CURL_CONNECTION_REFUSED = 7
# The nftables condition of each kind of fault. Partitioned nodes are assigned these in turn.
FAULTS = {
    "all packets": "",
    # LeNet's reply has about 240 kB, so its upload stops partway.
    "all packets after 100 kB": "quota over 100 kbytes",
    # An MTU black hole: TCP connects, and the TLS handshake times out.
    "packets over 100 bytes": "meta length > 100",
}


class Node(NamedTuple):
    """A SuperNode's name, its id at the SuperLink, its host and its process."""

    name: str
    node_id: str
    host: Host
    daemon: Daemon

    def count_instructions(self) -> int:
        """Return how many instructions the node has downloaded."""
        return self.daemon.log.count("Received successfully")


class MonitoredRun:
    """Starts a run, and keeps each row of `rounds.csv` as it was first read."""

    def __init__(self, fleet: Fleet, settings: Settings, directory: RunDirectory) -> None:
        self.directory = directory
        self.observed_rounds: list[dict[str, float]] = []
        self._fleet = fleet
        self._start_time = time.monotonic()
        self._process = fleet.start_run(fleet.app, {**settings, "out": str(directory.path)})

    @property
    def log(self) -> str:
        return self._fleet.run_log.read_text(errors="replace")

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def print_event(self, text: str) -> None:
        print(f"{time.monotonic() - self._start_time:5.0f} s  {text}", flush=True)

    def wait_until(self, description: str, condition: Callable[[], object]) -> None:
        """Poll `condition`. Raise if the run exits first, or no round ends for two timeouts."""
        progress_time = time.monotonic()
        while True:
            has_exited, is_met = self.has_exited(), condition()
            for row in self.directory.read_rounds()[len(self.observed_rounds) :]:
                self.observed_rounds.append(row)
                self.print_event(
                    f"Round {row['round']} took {row['seconds']:.0f} s, "
                    f"accuracy {row['accuracy']:.1%}"
                )
                progress_time = time.monotonic()
            if is_met:
                return
            if has_exited or time.monotonic() - progress_time > 2 * ROUND_TIMEOUT_SECONDS:
                raise FedwardError(f"Gave up waiting for {description}. The log:\n{self.log}")
            time.sleep(0.2)


def start_nodes(network: Network, fleet: Fleet, population: Population) -> list[Node]:
    """Register and start each node of `population` on a new host."""
    nodes = []
    for index in range(population.scenario.clients):
        name = f"node{index}"
        host, node_id = network.add_host(name), fleet.register_node(name)
        daemon = fleet.start_node(name, prepare_node(fleet, population, index), host)
        nodes.append(Node(name, node_id, host, daemon))
    for node in nodes:
        node.daemon.wait_for_log("SuperNode ID")
    return nodes


def check_access(fleet: Fleet, host: Host) -> Checks:
    """Check which of the server's APIs `host` can use without a node's key."""

    def post_request(port: int, path: str) -> tuple[int, str]:
        curl = run_on_host(
            host,
            *("curl", "--silent", "--output", "/dev/null", "--write-out", "%{http_code}"),
            *("--cacert", str(fleet.certificate), "--header", "Content-Type: application/protobuf"),
            *("--data", "", f"https://{fleet.server.address}:{port}{path}"),
        )
        return curl.returncode, curl.stdout

    _, status = post_request(fleet.fleet_port, "/v1/fleet/pull-messages")
    yield f"The Fleet API rejects an unsigned request over TLS ({status})", status == "401"
    _, status = post_request(fleet.fleet_port, "/v1/control/list-runs")
    yield f"The proxy denies the Control API ({status})", status == "403"
    exit_status, _ = post_request(fleet.superlink_port, "/v1/control/list-runs")
    yield "The SuperLink's own port is closed to nodes", exit_status == CURL_CONNECTION_REFUSED


def disconnect_nodes(network: Network, run: MonitoredRun, nodes: Sequence[Node]) -> None:
    """Disconnect each of `nodes` when it has downloaded the instruction of `PARTITION_ROUND`."""
    pending_faults = dict(zip(nodes, cycle(FAULTS)))

    def inject_faults() -> bool:
        for node in list(pending_faults):
            if node.count_instructions() >= PARTITION_ROUND:
                fault = pending_faults.pop(node)
                network.disconnect_host(node.host, FAULTS[fault])
                run.print_event(f"{node.name} loses {fault}")
        return not pending_faults

    run.wait_until(f"round {PARTITION_ROUND} to start", inject_faults)


def reconnect_nodes(
    network: Network, fleet: Fleet, run: MonitoredRun, nodes: Sequence[Node], delayed: Node | None
) -> None:
    """Heal the partition, and wait for `nodes`. `delayed` is disconnected until they are online."""

    def are_nodes_online() -> bool:
        time.sleep(5)  # Each query starts a process.
        listing = json.loads(fleet.run_flwr("supernode", "list", "--format", "json"))
        statuses = {str(entry["node-id"]): entry["status"] for entry in listing["nodes"]}
        return all(statuses[node.node_id] == "online" for node in nodes)

    network.reconnect_hosts()
    run.print_event("The partition heals")
    if delayed:
        network.disconnect_host(delayed.host)
        run.print_event(f"{delayed.name} loses all packets")
    run.wait_until("the partitioned nodes to return", are_nodes_online)
    network.reconnect_hosts()
    run.print_event("The partitioned nodes are online, and every host is connected")


def check_results(run: MonitoredRun, nodes: Sequence[Node], partitioned: Sequence[Node]) -> Checks:
    """Check the run's rounds, and each node's participation in them."""
    round_count, rounds = run.directory.scenario.rounds, run.directory.read_rounds()
    server_rounds = range(1, round_count + 1)
    yield "The run finished", run.directory.finished
    yield (
        f"Rounds 1 to {round_count} are each recorded once, unchanged since they ended",
        rounds == run.observed_rounds and [row["round"] for row in rounds] == list(server_rounds),
    )
    rows = list(run.directory.read_clients(round_count))
    outcomes = {
        (row["client"], int(row["round"])): row["reason"] if row["excluded"] == "True" else "used"
        for row in rows
    }
    for node in nodes:
        history = [outcomes.get((node.node_id, number), "not sampled") for number in server_rounds]
        print(f"{node.name}: {', '.join(history)}")
    max_score = max(float(row["score"] or 0) for row in rows)
    yield (
        f"The defense excluded no node, and no reply was invalid (highest score {max_score:.2f})",
        set(outcomes.values()) <= {"used", OFFLINE, NO_REPLY},
    )
    yield (
        "The server marked each partitioned node offline",
        all(f"node {node.node_id}: {OFFLINE}" in run.log for node in partitioned),
    )
    yield (
        "Every node's update was used in the first and in the last round",
        all(
            outcomes.get((node.node_id, number)) == "used"
            for node in nodes
            for number in (1, round_count)
        ),
    )


def check_deployment(options: argparse.Namespace) -> Checks:
    """Run the deployment that `options` describe, inject the faults, and check the outcome."""
    if not 0 < options.partitioned <= options.nodes:
        raise FedwardError(f"--partitioned must be from 1 to --nodes, {options.nodes}.")
    if not 0 <= options.loss < 1:
        raise FedwardError(f"--loss must be at least 0 and below 1, not {options.loss}.")
    if options.rounds < PARTITION_ROUND + 2:
        raise FedwardError(f"--rounds must be at least {PARTITION_ROUND + 2}.")
    settings = {
        "clients": options.nodes,
        "rounds": options.rounds,
        "min-replies": options.min_replies,
        "round-timeout": ROUND_TIMEOUT_SECONDS,
    }
    population = build_population(to_scenario(settings | {"data.name": "fashion-mnist-sample"}))
    with create_network(options.out / "logs", "curl", "nginx") as network:
        network.add_packet_loss(options.loss)
        fleet = Fleet(network.directory, network.cleanup, network.add_host("server"))
        fleet.start_superlink("--database", "state.db")
        fleet.start_proxy()
        nodes = start_nodes(network, fleet, population)
        yield from check_access(fleet, nodes[0].host)

        run_settings = {**prepare_server(fleet, population), **settings}
        run = MonitoredRun(fleet, run_settings, RunDirectory(options.out / "run"))
        partitioned, connected = nodes[: options.partitioned], nodes[options.partitioned :]
        disconnect_nodes(network, run, partitioned)
        delayed = connected[-1] if len(connected) >= options.min_replies else None
        if delayed:
            # A short outage of `delayed` keeps this round open until the other nodes have returned.
            # Otherwise the run could end within their reconnection backoff.
            run.wait_until(
                f"round {PARTITION_ROUND + 1} to start",
                lambda: delayed.count_instructions() > PARTITION_ROUND,
            )
        else:
            run.wait_until("the server to report the lost quorum", lambda: "Retrying" in run.log)
        reconnect_nodes(network, fleet, run, partitioned, delayed)
        run.wait_until("the run to end", run.has_exited)

        yield from check_results(run, nodes, partitioned)
        lost_count, packet_count = network.count_packets()
        loss = lost_count / packet_count
        yield (
            f"The router dropped {loss:.1%} of {packet_count:,} packets at random",
            abs(loss - options.loss) <= 4 * (options.loss / packet_count) ** 0.5,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10)
    parser.add_argument("--partitioned", type=int, default=3, help="how many nodes are cut off")
    parser.add_argument("--min-replies", type=int, default=2, help="the run's quorum")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--loss", type=float, default=0.05, help="the packet loss probability")
    run_checks(parser, check_deployment)
