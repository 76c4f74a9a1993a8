"""Runs `flower-supernode` so that it recovers from transient network and SuperLink errors.

Flower's SuperNode takes a TLS handshake timeout or an HTTP 500 for a permanent error. Its message
loop or its heartbeat thread then ends, but the process does not, so the node stays offline and no
supervisor restarts it. It also discards a reply after one failed upload request.

Usage: `python -m fed_app.clients.supernode FLOWER_SUPERNODE_ARGUMENTS`.
"""

import time
from collections.abc import Callable
from functools import partial
from logging import WARNING

import httpx
from flwr.app import Message
from flwr.common import log
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.exit import ExitCode, flwr_exit
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPushError,
    push_object_contents_from_iterable,
)
from flwr.supercore.object_store import ObjectStore
from flwr.supercore.retry import RetryInvoker, exponential, make_simple_http_retry_invoker
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.nodestate import NodeState
from flwr.supernode.start_client_internal import _push_messages

# A reply that always fails must not block the node, so uploads have a limited number of attempts.
UPLOAD_PATHS = ("/v1/fleet/push-messages", "/v1/fleet/push-object")
MAX_UPLOAD_ATTEMPTS = 6


def is_transient_error(error: Exception) -> bool:
    """Return whether `error` is a timeout, a closed connection, or a 5xx outside an upload."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error and error.request.url.path not in UPLOAD_PATHS
    # httpx keeps only the text of an `ssl.SSLEOFError`.
    return isinstance(error, httpx.TimeoutException) or "EOF occurred" in str(error)


def _create_retry_invoker() -> RetryInvoker:
    invoker = make_simple_http_retry_invoker()
    is_fatal_to_flower = invoker.should_giveup
    assert is_fatal_to_flower is not None
    invoker.should_giveup = lambda error: (
        not is_transient_error(error) and is_fatal_to_flower(error)
    )
    return invoker


def _create_heartbeat_sender(send_heartbeat: Callable[[], bool]) -> HeartbeatSender:
    def try_heartbeat() -> bool:
        try:
            return send_heartbeat()
        except httpx.HTTPStatusError as error:
            if not is_transient_error(error):
                raise
            log(WARNING, "Heartbeat failed (HTTP %d), retrying", error.response.status_code)
            return False

    return HeartbeatSender(try_heartbeat)


def _wait_for_object(object_store: ObjectStore, object_id: str) -> bytes:
    """Return the content of `object_id`, which is empty until the ClientApp has written it."""
    while (content := object_store.get(object_id)) == b"":
        time.sleep(0.1)
    assert content is not None
    return content


def _push_messages_with_retries(
    state: NodeState,
    object_store: ObjectStore,
    send: Callable[[Message, ObjectTree, float], tuple[set[str], str]],
    push_object: Callable[[int, str, str, bytes], None],
) -> None:
    """Call Flower's `_push_messages` with a `send` that uploads the objects too, with retries.

    The SuperLink rejects an object if its database is locked, or if it has stored the object but
    the response was lost. Sending the message again returns the objects that are still missing.
    """

    def upload_reply(message: Message, tree: ObjectTree, runtime: float) -> tuple[set[str], str]:
        missing_ids, session_id = send(message, tree, runtime)
        push_object_contents_from_iterable(
            ((object_id, _wait_for_object(object_store, object_id)) for object_id in missing_ids),
            partial(push_object, message.metadata.run_id, session_id),
        )
        return set(), session_id

    invoker = RetryInvoker(
        exponential,
        (ObjectPushError, httpx.HTTPStatusError),
        max_tries=MAX_UPLOAD_ATTEMPTS,
        max_time=None,
        on_backoff=lambda retry: log(WARNING, "Upload failed, retrying: %s", retry.exception),
    )
    _push_messages(state, object_store, partial(invoker.invoke, upload_reply), push_object)


def patch_fleet_connection() -> None:
    """Make Flower's requests to the Fleet API retry after a transient error."""
    vars(fleet_http_connection).update(
        make_simple_http_retry_invoker=_create_retry_invoker,
        HeartbeatSender=_create_heartbeat_sender,
    )
    vars(start_client_internal).update(_push_messages=_push_messages_with_retries)


def main() -> None:
    """Run the SuperNode, and exit with status 1 if its message loop ends."""
    patch_fleet_connection()
    flower_supernode()
    flwr_exit(ExitCode.SUPERNODE_CONNECTION_ERROR, "The SuperNode stopped after the error above.")


if __name__ == "__main__":
    main()
