"""A federation of the nodes in Flower's simulation engine."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import cycle

import numpy as np
from flwr.app import MessageType
from flwr.common import FitIns, FitRes, Parameters
from flwr.compat.common import recorddict_compat as records
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid

from fed_app.clients.hosting import build_batch_instruction, split_batch_reply
from fed_app.clients.simulated import CLIENT_FAILURE_PREFIX
from fed_app.config.node_ids import check_simulated_ids
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_seed
from fed_app.datasets.population import build_population
from fed_app.errors import FedwardError
from fed_app.server.collusion import craft_colluding_replies
from fed_app.server.exchange import Exchange
from fed_app.server.federation import PendingRound, Results
from fed_app.server.scheduling import build_batches, estimate_costs
from fed_app.storage.data_record import DataRecord

# Timeout for the first node registration, which Flower performs after starting the ServerApp.
REGISTRATION_TIMEOUT_SECONDS = 60.0
# Flower serializes a Ray backend exception as a string that starts with the exception class.
RAY_EXCEPTION_PREFIX = "<class 'ray.exceptions."

# The runs of a sweep share a loaded dataset, which is then hashed only once.
_describe_dataset = lru_cache(maxsize=1)(DataRecord.from_dataset)


class WorkerLostError(FedwardError):
    """Raised when a Ray worker process terminates, since Flower does not restart it."""


def _raise_on_failure(failures: Mapping[str, str]) -> None:
    """Raise `FedwardError` for the first failure, since a missing client changes the results."""
    for clients, reason in failures.items():
        cause = reason.rpartition("occurred. Message: ")[2].removesuffix("'>").strip()
        if cause.startswith(CLIENT_FAILURE_PREFIX):
            raise FedwardError(cause)
        error_class = WorkerLostError if cause.startswith(RAY_EXCEPTION_PREFIX) else FedwardError
        raise error_class(f"The worker of simulated clients {clients} failed: {cause}")


def wait_for_nodes(grid: Grid) -> list[int]:
    """Return the ids of the nodes that have registered so far, which are at least one."""
    deadline = time.monotonic() + REGISTRATION_TIMEOUT_SECONDS
    while not (node_ids := list(grid.get_node_ids())):
        if time.monotonic() > deadline:
            raise FedwardError("Flower started no nodes. num-supernodes must be at least 1.")
        time.sleep(0.02)
    return node_ids


class SimulatedFederation:
    """A scenario's population, whose clients run in batches on any number of nodes."""

    simulated = True
    secret = b""

    def __init__(self, grid: Grid, scenario: Scenario) -> None:
        check_simulated_ids(scenario)
        self._grid = grid
        self._population = build_population(scenario)
        dataset = self._population.dataset
        self.shape, self.classes = dataset.shape, dataset.classes
        self.anchor, self.test = self._population.anchor, dataset.test
        self.data_record = _describe_dataset(dataset, deployed=False)

    def sample_participants(self, server_round: int) -> Sequence[ClientProxy]:
        # These proxies only identify the clients. Messages go to the nodes.
        clients = self._population.sample_participants(server_round)
        scenario = self._population.scenario
        if blocked := set(map(int, scenario.defense.blocked_clients)):
            # Only the blocked participants are replaced, so that the rest of the run is comparable.
            rng = np.random.default_rng(derive_seed(scenario.seed, "substitutes", server_round))
            order = dict.fromkeys([*clients, *rng.permutation(scenario.clients).tolist()])
            unblocked = [client for client in order if client not in blocked]
            clients = sorted(unblocked[: scenario.count_participants()])
        return [self._build_proxy(client) for client in clients]

    def has_seen_node(self, node: str) -> bool:
        return int(node) < self._population.scenario.clients

    def send_instructions(self, instructions: Sequence[tuple[ClientProxy, FitIns]]) -> PendingRound:
        proxies = {int(proxy.cid): proxy for proxy, _ in instructions}
        exchange = self._send_batches({int(proxy.cid): ins for proxy, ins in instructions})

        def wait_for_results() -> tuple[Results, Mapping[str, str]]:
            batches, failures = exchange.collect_replies()
            _raise_on_failure(failures)
            replies = {client: reply for _, batch in batches for client, reply in batch.items()}
            results = [(proxies[client], replies[client]) for client in sorted(proxies)]
            craft_colluding_replies(self._population, instructions[0][1], results)
            return results, failures

        return wait_for_results

    def _build_batches(
        self, instructions: Mapping[int, FitIns], node_count: int
    ) -> Iterator[list[int]]:
        """Batch the clients that share an instruction, as all do under a built-in strategy."""
        groups: dict[int, list[int]] = defaultdict(list)
        for client, instruction in instructions.items():
            groups[id(instruction)].append(client)
        for clients in groups.values():
            instruction = instructions[clients[0]]
            costs = estimate_costs(self._population, clients, int(instruction.config["round"]))
            model_bytes = sum(map(len, instruction.parameters.tensors))
            yield from build_batches(costs, node_count, model_bytes)

    def _send_batches(self, instructions: Mapping[int, FitIns]) -> Exchange[dict[int, FitRes]]:
        node_ids = wait_for_nodes(self._grid)
        messages = []
        for batch, node_id in zip(
            self._build_batches(instructions, len(node_ids)), cycle(node_ids)
        ):
            node = self._build_proxy(node_id)
            node.cid = ", ".join(map(str, batch))  # The key of this message's failure.
            instruction = build_batch_instruction(instructions[batch[0]], batch)
            messages.append((node, records.fitins_to_recorddict(instruction, keep_input=True)))
        return Exchange(
            self._grid,
            MessageType.TRAIN,
            messages,
            lambda content: split_batch_reply(
                records.recorddict_to_fitres(content, keep_input=True)
            ),
        )

    def _build_proxy(self, node_id: int) -> ClientProxy:
        return GridClientProxy(node_id, self._grid, self._grid.run.run_id)

    def evaluate_on_clients(
        self, server_round: int, parameters: Parameters, clients: Sequence[str]
    ) -> Mapping[str, float | None]:
        return {}

    def get_role(self, client: str, server_round: int) -> str | None:
        return self._population.get_role(int(client), server_round)
