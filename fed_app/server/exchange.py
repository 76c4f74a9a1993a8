"""Sends a round's instructions through Flower's Grid and collects the replies."""

import math
import time
from collections.abc import Callable, Iterable
from threading import Lock, Thread

from flwr.app import DEFAULT_TTL, Message, RecordDict
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from httpx import HTTPStatusError

from fed_app.storage.decision_log import NO_REPLY, OFFLINE

MALFORMED = "malformed reply"
POLLS_PER_SECOND = 10
# The grace period for downloading pending replies, as a fraction of `timeout`.
GRACE_FRACTION = 0.1
MIN_GRACE_SECONDS = 5.0


class Exchange[Reply]:
    """Pushes `instructions` on construction, as a non-blocking `Grid.send_and_receive`."""

    def __init__(
        self,
        grid: Grid,
        message_type: str,
        instructions: Iterable[tuple[ClientProxy, RecordDict]],
        parse_reply: Callable[[RecordDict], Reply],
        ttl: float = DEFAULT_TTL,
    ) -> None:
        self._grid = grid
        self._parse_reply = parse_reply
        # The SuperLink drops an expired message without an error reply.
        self._expiry_time = time.monotonic() + ttl
        messages = [
            (proxy, Message(content, proxy.node_id, message_type, ttl=ttl))
            for proxy, content in instructions
        ]
        grid.push_messages([message for _, message in messages])
        # `_proxies` and `_outcomes` are keyed by the instruction's message id. A `str` in
        # `_outcomes` is a failure reason.
        self._proxies = {message.metadata.message_id: proxy for proxy, message in messages}
        self._outcomes: dict[str, Reply | str] = {}

    def collect_replies(self) -> tuple[list[tuple[ClientProxy, Reply]], dict[str, str]]:
        """Wait for the replies; return them and the failure reasons by client id."""
        self._wait_for_replies()
        replies, failures = [], {}
        for message_id, proxy in self._proxies.items():
            outcome = self._outcomes.pop(message_id, NO_REPLY)
            if isinstance(outcome, str):
                failures[proxy.cid] = outcome
            else:
                replies.append((proxy, outcome))
        return replies, failures

    def _wait_for_replies(self) -> None:
        start_time = time.monotonic()
        while pending_ids := self._proxies.keys() - self._outcomes.keys():
            self._pull_replies(pending_ids)
            if time.monotonic() > self._expiry_time:
                return
            if len(self._outcomes) < len(self._proxies):
                # 2% of the elapsed time: short rounds end promptly, and long ones poll rarely.
                time.sleep(min(max((time.monotonic() - start_time) / 50, 0.002), 0.05))

    def _pull_replies(self, message_ids: Iterable[str]) -> None:
        for message in self._grid.pull_messages(message_ids):
            self._outcomes[message.metadata.reply_to_message_id] = self._parse_message(message)

    def _parse_message(self, message: Message) -> Reply | str:
        if message.has_error():
            return str(message.error.reason)
        try:
            return self._parse_reply(message.content)
        except KeyError, TypeError, ValueError:
            return MALFORMED


class TimedExchange[Reply](Exchange[Reply]):
    """An exchange with deployed nodes that accepts replies stored within `timeout` seconds.

    The last poll starts at the deadline. The TTL exceeds `timeout` by a grace period for that poll,
    since a reply expires with its instruction. A node that disconnects without a reply fails with
    `OFFLINE`.

    Each reply is pulled in a separate thread: Flower's pull blocks for minutes on a partially
    uploaded reply, and a decoding error discards the other replies in the batch.
    """

    def __init__(
        self,
        grid: Grid,
        message_type: str,
        instructions: Iterable[tuple[ClientProxy, RecordDict]],
        parse_reply: Callable[[RecordDict], Reply],
        timeout: float,
    ) -> None:
        grace_seconds = max(GRACE_FRACTION * timeout, MIN_GRACE_SECONDS)
        # Set `_deadline` before pushing, since a message's TTL starts at its creation.
        self._deadline = time.monotonic() + timeout
        super().__init__(grid, message_type, instructions, parse_reply, ttl=timeout + grace_seconds)
        self._grace_deadline = max(self._deadline, time.monotonic()) + grace_seconds
        # `_poll_interval` increases with the node count, to limit the total request rate.
        self._poll_interval = min(max(len(self._proxies), 10) / POLLS_PER_SECOND, timeout / 20)
        self._online_node_ids: set[int] = set()
        self._node_query_time = -math.inf
        self._node_query_lock = Lock()
        self._threads = [
            Thread(target=self._poll_reply, args=[message_id], daemon=True)
            for message_id in self._proxies
        ]
        for thread in self._threads:
            thread.start()

    def _poll_reply(self, message_id: str) -> None:
        while (now := time.monotonic()) < self._grace_deadline:
            remaining_seconds = self._deadline - now
            is_last_poll = remaining_seconds <= self._poll_interval
            time.sleep(min(max(remaining_seconds, 0), self._poll_interval))
            try:
                # Read `is_online` before pulling, so that a reply sent before a disconnect is
                # accepted.
                is_online = self._is_node_online(self._proxies[message_id].node_id)
                self._pull_replies([message_id])
                if not is_online:
                    self._outcomes.setdefault(message_id, OFFLINE)
            except HTTPStatusError:
                # A SuperLink error, such as a locked database, is not a node failure.
                time.sleep(self._poll_interval if is_last_poll else 0)
                continue
            except Exception:
                self._outcomes[message_id] = MALFORMED
            if is_last_poll or message_id in self._outcomes:
                return

    def _is_node_online(self, node_id: int) -> bool:
        """Return whether `node_id` is online. The node list is cached for one poll interval."""
        with self._node_query_lock:
            if time.monotonic() - self._node_query_time >= self._poll_interval:
                self._online_node_ids = set(self._grid.get_node_ids())
                self._node_query_time = time.monotonic()
            return node_id in self._online_node_ids

    def _wait_for_replies(self) -> None:
        for thread in self._threads:
            thread.join(max(self._grace_deadline - time.monotonic(), 0))
