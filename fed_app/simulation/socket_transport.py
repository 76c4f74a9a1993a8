"""Runs a Flower command with the SuperLink's HTTP APIs on a Unix socket instead of a TCP port.

The Control API has no authentication, and any local user can connect to a loopback port. Only the
owner of `FLWR_HOME` can connect to a socket in that directory. Flower has no Unix socket option, so
each Flower process starts through this script, which patches the transport.

The script is executed by file path and does not import `fed_app`, so that an app's bundle takes
precedence over the installed package.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from typing import Any

SOCKET_NAME = "superlink.sock"
ARGUMENTS_VARIABLE = "FEDWARD_FLOWER_ARGUMENTS"
FORK_SERVER = str(Path(__file__).with_name("fork_server.py"))


def uses_ray_cluster() -> bool:
    """Return whether `RAY_ADDRESS` names an existing cluster. With `local`, Ray starts its own."""
    return os.environ.get("RAY_ADDRESS", "") not in {"", "local"}


def wrap_command(
    command: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment that run Flower's `command` through this script.

    Arguments are passed in an environment variable, since they can contain a task token and command
    lines are world-readable.
    """
    program, *arguments = command
    options = ["--serve"] if program == "flower-superlink" else []
    return (
        [sys.executable, "-P", FORK_SERVER, *options, __file__, program],
        {**environment, ARGUMENTS_VARIABLE: json.dumps(arguments)},
    )


def _patch_server(socket_path: str) -> None:
    """Make Uvicorn bind `socket_path`, which takes precedence over its host and port."""
    import uvicorn

    uvicorn.run = partial(uvicorn.run, uds=socket_path)


def _patch_clients(socket_path: str) -> None:
    """Patch the Control and Runtime API clients to always connect to `socket_path`."""
    import httpx
    from flwr.supercore.protobuf.client import ProtobufClient

    original_init = ProtobufClient.__init__

    def init_client(client: ProtobufClient, *args: Any, **kwargs: Any) -> None:
        original_init(client, *args, **kwargs)
        with client._client as tcp_client:
            client._client = httpx.Client(
                # `verify=False` skips loading CA certificates at start-up; the socket does not use
                # TLS.
                transport=httpx.HTTPTransport(uds=socket_path, verify=False),
                timeout=tcp_client.timeout,
                follow_redirects=tcp_client.follow_redirects,
            )

    ProtobufClient.__init__ = init_client  # type: ignore[method-assign, assignment]


def _patch_subprocesses(flower_programs: set[str]) -> None:
    """Make child processes that run one of `flower_programs` start through this script."""

    class WrappedPopen(subprocess.Popen[bytes]):
        def __init__(self, args: Sequence[str], **kwargs: Any) -> None:
            if args[0] in flower_programs:
                args, kwargs["env"] = wrap_command(args, kwargs.get("env") or os.environ)
            super().__init__(args, **kwargs)

    subprocess.Popen = WrappedPopen  # type: ignore[misc, assignment]


def _patch_dispatch_interval() -> None:
    """Make the simulation engine poll for instructions every 2 ms per node, up to its own 100 ms.

    The interval is a literal in Flower, and every round would wait for it.
    """
    from flwr.server.superlink.fleet.vce import vce_api

    original_dispatch: Any = vce_api.add_messages_to_queue

    def dispatch_messages(state: Any, queue: Any, nodes_mapping: Any, f_stop: Any) -> None:
        def wait_for_stop(timeout: float) -> None:
            f_stop.wait(min(timeout, 0.002 * len(nodes_mapping)))

        stop_event = SimpleNamespace(is_set=f_stop.is_set, wait=wait_for_stop)
        original_dispatch(state, queue, nodes_mapping, stop_event)

    vce_api.add_messages_to_queue = dispatch_messages


def _patch_ray_startup() -> None:
    """Make a local Ray cluster fork its workers, and start no autoscaler or dashboard process."""
    import ray
    from ray._private import node

    original_init, original_start = ray.init, node.Node.start_raylet

    def start_raylet(self: Any, *args: Any, **kwargs: Any) -> None:
        self._ray_params.setup_worker_path = FORK_SERVER
        self._ray_params.worker_path = str(Path(__file__).with_name("ray_worker.py"))
        original_start(self, *args, **kwargs)

    node.Node.start_raylet = start_raylet  # type: ignore[method-assign]
    for method_name in "start_monitor", "start_api_server":
        setattr(node.Node, method_name, lambda *_, **__: None)
    # Flower's `runtime_env` only sets PYTHONPATH, which local workers inherit.
    ray.init = lambda runtime_env, **options: original_init(**options)


def run_program(program: str) -> None:
    """Run Flower's console script `program` with the arguments that `wrap_command` stored."""
    sys.argv = [program, *json.loads(os.environ.pop(ARGUMENTS_VARIABLE))]
    socket_path = str(Path(os.environ["FLWR_HOME"], SOCKET_NAME))
    entry_points = distribution("flwr").entry_points
    if program == "flower-superlink":
        _patch_server(socket_path)
    else:
        _patch_clients(socket_path)
    # The SuperLink starts the SuperExec, which starts a process for each run.
    if program in {"flower-superlink", "flower-superexec"}:
        _patch_subprocesses(entry_points.names)
    if program == "flwr-simulation":
        _patch_dispatch_interval()
        if not uses_ray_cluster():
            _patch_ray_startup()
    sys.exit(entry_points[program].load()())


if __name__ == "__main__":
    run_program(sys.argv[1])
