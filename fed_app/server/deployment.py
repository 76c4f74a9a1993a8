"""A federation of untrusted, deployed SuperNodes that can disconnect at any time."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from logging import INFO, WARNING

import numpy as np
from flwr.app import MessageType, RecordDict
from flwr.common import Config, EvaluateIns, FitIns, Parameters, log
from flwr.compat.common import recorddict_compat as records
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid
from flwr.supercore.error import ApiErrorCode, FlowerError
from httpx import HTTPStatusError

from fed_app.config.groups.fields import split_list
from fed_app.config.node_ids import check_deployed_ids
from fed_app.config.seeds import derive_secret_seed
from fed_app.errors import FedwardError
from fed_app.server.exchange import MALFORMED, TimedExchange
from fed_app.server.federation import PendingRound, Results
from fed_app.server.reported_metrics import aggregate_evaluations
from fed_app.server.server_data import load_secret, load_server_data
from fed_app.storage.changes import find_controls
from fed_app.storage.decision_log import NO_REPLY, OFFLINE, read_decisions
from fed_app.storage.run_directory import RunDirectory
from fed_app.strategies.classic.adapter import to_arrays, to_replies
from fed_app.strategies.layout import Layout
from fed_app.strategies.replies.validation import ReplyValidator
from fed_app.tasks.task import FROZEN_DIGEST_KEY

POLL_INTERVAL_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 300.0
MAX_BACKOFF_EXPONENT = 3
MAX_REASON_LENGTH = 300
# Scenario keys that are not sent to nodes: server file paths, and attack and defense settings.
PRIVATE_KEYS = {
    "data": {"path", "options"},
    "model": {"checkpoint"},
    "attack": True,
    "defense": True,
}


class DeployedFederation:
    """A federation of the nodes connected to `grid`'s SuperLink."""

    simulated = False

    def __init__(self, grid: Grid, run_directory: RunDirectory) -> None:
        self._grid = grid
        self._scenario = scenario = run_directory.scenario
        self.secret = load_secret(run_directory)
        dataset, self.data_record = load_server_data(scenario, self.secret)
        self.shape, self.classes = dataset.shape, dataset.classes
        self.anchor, self.test = dataset.train, dataset.test
        self._trusted_nodes = frozenset(scenario.defense.trusted_clients)
        self._blocked_nodes = frozenset(scenario.defense.blocked_clients)
        self._seen_nodes = _read_seen_nodes(run_directory)
        self._has_started = False
        log(INFO, "The server has %d anchor and %d test samples", len(self.anchor), len(self.test))

    def get_role(self, client: str, server_round: int) -> None:
        return None

    def has_seen_node(self, node: str) -> bool:
        return node in self._seen_nodes

    def sample_participants(self, server_round: int) -> Sequence[ClientProxy]:
        scenario = self._scenario
        if not self._has_started:
            self._wait_for_initial_nodes()
        online = self._wait_for_quorum()
        size = max(int(scenario.participation * len(online) + 0.5), scenario.min_replies)
        rng = np.random.default_rng(derive_secret_seed(self.secret, "participants", server_round))
        sampled_nodes = {online[index] for index in rng.permutation(len(online))[:size]}
        return [
            self._create_proxy(node)
            for node in online
            if node in sampled_nodes or node in self._trusted_nodes
        ]

    def _wait_for_initial_nodes(self) -> None:
        """Wait up to `round-timeout` for `clients` nodes, then raise if there is no quorum."""
        scenario = self._scenario
        deadline = time.monotonic() + scenario.round_timeout

        def is_ready(nodes: list[str]) -> bool:
            check_deployed_ids(scenario, self._seen_nodes)
            is_complete = len(nodes) >= self._count_expected_nodes()
            return (is_complete and not self._check_quorum(nodes)) or time.monotonic() > deadline

        online = self._wait_for_nodes(is_ready)
        for node in sorted((self._trusted_nodes | self._blocked_nodes) - self._seen_nodes):
            log(WARNING, "The trusted or blocked node %s has never connected. Check its id", node)
        if quorum_error := self._check_quorum(online):
            raise FedwardError(
                f"After {scenario.round_timeout:g} s the run has {quorum_error}. List the nodes "
                "with `flwr supernode list`, and start the offline ones."
            )

    def _wait_for_quorum(self, replied_nodes: Sequence[str] = ()) -> list[str]:
        """Block until the online nodes and `replied_nodes` form a quorum; return online nodes."""
        return self._wait_for_nodes(
            lambda nodes: not self._check_quorum([*{*nodes, *replied_nodes}])
        )

    def _wait_for_nodes(self, is_ready: Callable[[list[str]], bool]) -> list[str]:
        logged_nodes = None
        while not is_ready(online := self._get_online_nodes()):
            if online != logged_nodes:
                expected_count = self._count_expected_nodes()
                status = self._check_quorum(online) or f"{len(online)} of {expected_count} nodes"
                log(INFO, "Waiting for nodes: the run has %s", status)
                logged_nodes = online
            time.sleep(POLL_INTERVAL_SECONDS)
        return online

    def _get_online_nodes(self) -> list[str]:
        """Return the connected nodes that are not blocked."""
        with _interrupt_if_stopped():
            nodes = [str(node) for node in sorted(self._grid.get_node_ids())]
        self._seen_nodes.update(nodes)
        return [node for node in nodes if node not in self._blocked_nodes]

    def _count_expected_nodes(self) -> int:
        """Return `clients` without the blocked nodes that are known to be among them."""
        return self._scenario.clients - len(self._blocked_nodes & self._seen_nodes)

    def _create_proxy(self, node: str) -> ClientProxy:
        return GridClientProxy(int(node), self._grid, self._grid.run.run_id)

    def _check_quorum(self, nodes: Sequence[str]) -> str:
        """Return the unmet quorum condition for `nodes`, or "" if `nodes` form a quorum."""
        if len(nodes) < (min_replies := self._scenario.min_replies):
            return f"{len(nodes)} of the {min_replies} nodes that min-replies requires"
        # Without anchor samples, require a node from `defense.trusted-nodes`: otherwise an attacker
        # could remove the defense's reference by blocking those nodes.
        if self._trusted_nodes and self._trusted_nodes.isdisjoint(nodes) and not len(self.anchor):
            return "none of defense.trusted-nodes, its only anchor"
        return ""

    def send_instructions(self, instructions: Sequence[tuple[ClientProxy, FitIns]]) -> PendingRound:
        first = instructions[0][1]
        config = self._build_config(int(first.config["round"]))
        if FROZEN_DIGEST_KEY in first.config:
            config[FROZEN_DIGEST_KEY] = first.config[FROZEN_DIGEST_KEY]
        instruction = FitIns(first.parameters, config)
        return lambda: self._train_until_quorum(
            [proxy.cid for proxy, _ in instructions], instruction
        )

    def _train_until_quorum(
        self, nodes: Sequence[str], instruction: FitIns
    ) -> tuple[Results, dict[str, str]]:
        """Resend `instruction` to `nodes` without a valid reply until a quorum has replied."""
        server_round = instruction.config["round"]
        content = records.fitins_to_recorddict(instruction, keep_input=True)
        validator = ReplyValidator(Layout(to_arrays(instruction.parameters)))
        results: Results = []
        failures: dict[str, str] = {}
        for attempt in count():
            replies, failed = self._exchange_messages(
                MessageType.TRAIN,
                nodes,
                content,
                lambda reply: records.recorddict_to_fitres(reply, keep_input=True),
                # Exponential backoff lets nodes slower than `round-timeout` finish a round.
                self._scenario.round_timeout * 2 ** min(attempt, MAX_BACKOFF_EXPONENT),
            )
            results = [(proxy, fit) for proxy, fit in results if proxy.cid not in nodes] + replies
            failures = {node: reason for node, reason in failures.items() if node not in nodes}
            failures |= _log_failures(server_round, failed)
            admitted, rejected = validator.validate_replies(to_replies(results))
            valid_nodes = [reply.client for reply, _ in admitted]
            if not (quorum_error := self._check_quorum(valid_nodes)):
                break
            is_any_absent = not {NO_REPLY, OFFLINE}.isdisjoint(failures.values())
            if attempt and rejected and not (valid_nodes or is_any_absent):
                break  # All online nodes sent invalid replies, so a retry cannot help.
            for node, reason in rejected.items():
                log(WARNING, "Round %s, node %s: %s", server_round, node, reason)
            if not (self._has_started or results or is_any_absent):
                causes = "\n".join(f"Node {node} {reason}" for node, reason in failures.items())
                raise FedwardError(f"No node could train.\n{causes}")
            log(WARNING, "Round %s has replies from %s. Retrying", server_round, quorum_error)
            time.sleep(min(POLL_INTERVAL_SECONDS * 2 ** min(attempt, 20), MAX_RETRY_DELAY_SECONDS))
            online = self._wait_for_quorum(valid_nodes)
            nodes = [node for node in online if node not in valid_nodes]
        self._has_started = True
        return results, failures

    def evaluate_on_clients(
        self, server_round: int, parameters: Parameters, clients: Sequence[str]
    ) -> Mapping[str, float | None]:
        if len(self.test) or not clients:
            return {}
        instruction = EvaluateIns(parameters, self._build_config(server_round))
        content = records.evaluateins_to_recorddict(instruction, keep_input=True)
        replies, failures = self._exchange_messages(
            MessageType.EVALUATE,
            clients,
            content,
            records.recorddict_to_evaluateres,
            self._scenario.round_timeout,
        )
        _log_failures(f"{server_round}'s evaluation", failures)
        max_examples = self._scenario.defense.max_examples or None
        return aggregate_evaluations([evaluation for _, evaluation in replies], max_examples)

    def _exchange_messages[Reply](
        self,
        message_type: str,
        nodes: Sequence[str],
        content: RecordDict,
        parse_reply: Callable[[RecordDict], Reply],
        timeout: float,
    ) -> tuple[list[tuple[ClientProxy, Reply]], dict[str, str]]:
        """Send `content` to `nodes`; return the replies and the failure reasons by node id."""
        instructions = [(self._create_proxy(node), content) for node in nodes]
        with _interrupt_if_stopped():
            exchange = TimedExchange(self._grid, message_type, instructions, parse_reply, timeout)
            replies, failures = exchange.collect_replies()
        if MALFORMED in failures.values():
            # After `flwr stop`, every pending pull fails with `MALFORMED`. This request detects the
            # stop before the round is recorded with those failures.
            with suppress(HTTPStatusError):
                self._get_online_nodes()
        return replies, failures

    def _build_config(self, server_round: int) -> Config:
        # With a test set on the server, nodes do not hold out test samples.
        scenario = self._scenario
        if len(self.test):
            data = scenario.data.model_copy(update={"test_share": 0.0})
            scenario = scenario.model_copy(update={"data": data})
        scenario_json = scenario.model_dump_json(by_alias=True, exclude=PRIVATE_KEYS)  # type: ignore[arg-type]
        return {"round": server_round, "scenario": scenario_json}


@contextmanager
def _interrupt_if_stopped() -> Iterator[None]:
    """Raise SIGINT, on which Flower exits, if `flwr stop` has revoked the ServerApp's token."""
    try:
        yield
    except FlowerError as error:
        if error.code == ApiErrorCode.RUNTIME_AUTHENTICATION_FAILED:
            signal.raise_signal(signal.SIGINT)
        raise


def _read_seen_nodes(run_directory: RunDirectory) -> set[str]:
    """Return the nodes that connected in the completed rounds. A blocked one may have no row."""
    last_round = len(run_directory.read_rounds())
    nodes = {row["client"] for row in run_directory.read_clients(last_round)}
    for decisions in read_decisions(run_directory, last_round, first_round=last_round):
        blocked = find_controls(run_directory, last_round)["defense.blocked-nodes"]
        nodes.update(set(split_list(blocked, ",")).difference(decisions.unseen_nodes))
    return nodes


def _log_failures(round_label: object, failures: Mapping[str, str]) -> dict[str, str]:
    """Log each failure, with the node's error text truncated to one printable line."""
    reasons = {}
    for node, reason in failures.items():
        if reason not in (NO_REPLY, OFFLINE):
            # Flower wraps an exception's text as <class 'Name'>:<'text'>.
            text = (reason.partition(":<'")[2].removesuffix("'>") or reason)[:MAX_REASON_LENGTH]
            reason = "failed: " + "".join(c if c.isprintable() else " " for c in text)
        log(WARNING, "Round %s, node %s: %s", round_label, node, reason)
        reasons[node] = reason
    return reasons
