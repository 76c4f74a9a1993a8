"""Tests for the SuperNode's recovery, with Flower's Fleet client and a scripted SuperLink."""

import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from threading import Event, Thread
from unittest.mock import Mock

import httpx
import pytest
from flwr.proto.fleet_pb2 import ActivateNodeResponse
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatResponse
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supercore.retry import retry_invoker
from flwr.supernode import fleet_http_connection, start_client_internal

from fed_app.clients import supernode
from fed_app.simulation.superlink import build_private_environment, find_free_port

HANDSHAKE_TIMEOUT = httpx.ConnectTimeout("_ssl.c:1064: The handshake operation timed out")
INVALID_CERTIFICATE = httpx.ConnectError(
    "[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed"
)
RESPONSES = {
    "activate-node": ActivateNodeResponse(node_id=7).SerializeToString(),
    "send-node-heartbeat": SendNodeHeartbeatResponse(success=True).SerializeToString(),
}
# Runs the real process against a SuperLink that rejects every request after the activation.
REJECTED_NODE = """
import httpx
from fed_app.clients import supernode

def send_request(client, request):
    is_activation = request.url.path.endswith(("register-node", "activate-node"))
    return httpx.Response(200 if is_activation else 400, request=request)

httpx.Client.send = send_request
supernode.main()
"""


@pytest.fixture(autouse=True)
def patch_flower(monkeypatch):
    """Apply the SuperNode's patches for one test, without retry delays."""
    for module, name in [
        (fleet_http_connection, "make_simple_http_retry_invoker"),
        (fleet_http_connection, "HeartbeatSender"),
        (start_client_internal, "_push_messages"),
    ]:
        monkeypatch.setattr(module, name, getattr(module, name))
    supernode.patch_fleet_connection()
    monkeypatch.setattr(retry_invoker.random, "uniform", lambda *_: 0.0)


@pytest.fixture
def connect_node(monkeypatch):
    """Connect to a SuperLink whose first `method` fails. Yield `receive` and a retry event."""

    @contextmanager
    def connect(method, failure):
        failures, retried = [failure], Event()

        def send_request(client, request):
            name = request.url.path.rpartition("/")[2]
            if name == method and failures:
                if isinstance(failures.pop(), Exception):
                    raise failure
                return httpx.Response(failure, request=request)
            if name == method:
                retried.set()
            return httpx.Response(200, content=RESPONSES.get(name, b""), request=request)

        monkeypatch.setattr(httpx.Client, "send", send_request)
        with fleet_http_connection.http_request_response("127.0.0.1:1", True) as connection:
            yield connection[1], retried

    return connect


@pytest.mark.parametrize(
    ("failure", "expects_retry"),
    [
        (HANDSHAKE_TIMEOUT, True),
        (500, True),
        (503, True),
        (INVALID_CERTIFICATE, False),
        (400, False),
    ],
)
def test_poll_is_retried_only_after_transient_error(connect_node, failure, expects_retry):
    with connect_node("pull-messages", failure) as (receive, retried):
        receive()
    assert retried.is_set() == expects_retry


def test_heartbeat_is_retried_after_server_error(connect_node):
    with connect_node("send-node-heartbeat", 500) as (_, retried):
        assert retried.wait(10)
    assert retried.is_set()


def test_server_error_on_upload_is_not_transient():
    response = httpx.Response(500, request=httpx.Request("POST", "/v1/fleet/push-object"))
    error = httpx.HTTPStatusError("500", request=response.request, response=response)
    assert not supernode.is_transient_error(error)


@pytest.mark.parametrize(
    ("rejection_count", "is_rejected_object_stored", "expected_attempts", "expected_objects"),
    [
        (0, False, 1, {"a": b"A", "b": b"B"}),
        (2, False, 3, {"a": b"A", "b": b"B"}),
        (1, True, 2, {"a": b"A", "b": b"B"}),
        (100, False, supernode.MAX_UPLOAD_ATTEMPTS, {}),
    ],
)
def test_upload_resends_missing_objects_up_to_attempt_limit(
    rejection_count, is_rejected_object_stored, expected_attempts, expected_objects
):
    stored_objects, sessions = {}, []

    def send_message(message, tree, runtime):
        sessions.append(len(sessions))
        return {"a", "b"} - stored_objects.keys(), sessions[-1]

    def push_object(run_id, session_id, object_id, content):
        if session_id >= rejection_count or is_rejected_object_stored:
            stored_objects[object_id] = content
        if session_id < rejection_count:
            raise ObjectPushError(object_id, run_id, session_id)

    state = Mock(get_messages=Mock(return_value=[Mock()]))
    object_store = Mock(
        get=lambda object_id: object_id.upper().encode(), get_object_tree=lambda _: ObjectTree()
    )
    start_client_internal._push_messages(state, object_store, send_message, push_object)
    assert (len(sessions), stored_objects) == (expected_attempts, expected_objects)
    object_store.delete.assert_called_once()


def test_connection_closed_during_handshake_is_transient():
    def close_after_client_hello():
        with server.accept()[0] as connection:
            connection.recv(1 << 16)

    with socket.create_server(("127.0.0.1", 0)) as server:
        Thread(target=close_after_client_hello).start()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        with pytest.raises(httpx.ConnectError, match="SSL") as caught:
            httpx.get(
                f"https://127.0.0.1:{server.getsockname()[1]}", verify=context, trust_env=False
            )
    assert supernode.is_transient_error(caught.value)


def test_process_exits_when_message_loop_ends(tmp_path):
    arguments = ["--insecure", "--isolation", "process", "--port", str(find_free_port())]
    node = subprocess.run(
        [sys.executable, "-c", REJECTED_NODE, *arguments],
        env=build_private_environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert node.returncode == 1
    assert "The SuperNode stopped" in node.stderr
