"""Runs Python scripts in forks of a process that has already imported their libraries.

Importing Flower, Ray and PyTorch in each process would be most of a simulation's start-up time.

    fork_server.py --serve SCRIPT ARGUMENT...   Starts the servers, then runs SCRIPT itself.
    fork_server.py SCRIPT ARGUMENT...           Runs SCRIPT in a fork, and waits for it.

A fork gets the client's arguments, environment, working directory and standard streams, and is
killed when the client exits. Without a server, the client runs SCRIPT in a new interpreter.

The sockets are in `FLWR_HOME`, which only its owner can access. The script is executed by file path
and does not import `fed_app`, so that an app's bundle takes precedence over the installed package.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import NoReturn

FLOWER_MODULES = ("flwr.superlink.cli", "flwr.supercore.cli", "flwr.cli.app")
# Ray cannot be preloaded: it reads a worker's job id from the environment on import.
ENGINE_MODULES = ("torch", "numba")
# Flower's other programs have their own server, so that they start during the import of PyTorch.
ENGINE_PROGRAMS = {"flwr-simulation", "ray_worker.py"}
STANDARD_STREAMS = (0, 1, 2)


def _get_socket_path(*, is_engine: bool) -> str:
    return str(Path(os.environ["FLWR_HOME"], "engine.sock" if is_engine else "flower.sock"))


def _preload_modules(names: Sequence[str]) -> None:
    """Import `names`. A script that needs a broken module reports the error on its own import."""
    gc.disable()
    for name in names:
        with suppress(Exception):
            import_module(name)
    # Collections would write to every object, and so copy the pages that the forks share.
    gc.freeze()
    gc.enable()


def start_servers() -> list[str] | None:
    """Fork both servers. Return None in the caller, and a client's command in each of its forks."""
    listeners = [
        socket.create_server(_get_socket_path(is_engine=is_engine), family=socket.AF_UNIX)
        for is_engine in (False, True)
    ]
    _preload_modules(FLOWER_MODULES)
    for module_names in ENGINE_MODULES, ():
        with listeners.pop() as listener:
            if not os.fork():
                for other_listener in listeners:
                    other_listener.close()
                _preload_modules(module_names)
                return _accept_clients(listener)
    return None


def _accept_clients(listener: socket.socket) -> list[str]:
    """Fork a supervisor and a script's process for each client. Only the latter returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the supervisors.
    while True:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if pid := os.fork():
                _supervise_process(pid, connection)
            return _adopt_client_state(connection)


def _supervise_process(pid: int, connection: socket.socket) -> NoReturn:
    """Send the exit code of `pid` to the client, or kill `pid` if the client exits first."""

    def kill_on_disconnect() -> None:
        poller = select.poll()
        poller.register(connection, select.POLLHUP)
        poller.poll()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    Thread(target=kill_on_disconnect, daemon=True).start()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(BrokenPipeError):
        connection.send(bytes([exit_code if exit_code >= 0 else 128 - exit_code]))
    os._exit(0)


def _adopt_client_state(connection: socket.socket) -> list[str]:
    """Apply the request on `connection` to this process, and return the client's command."""
    # Ray signals a worker's whole process group.
    os.setpgid(0, 0)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, len(STANDARD_STREAMS))
    for descriptor, stream in zip(descriptors, STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    with connection.makefile("rb") as request:
        command, environment, working_directory = json.load(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    return list(command)


def run_client(command: Sequence[str]) -> NoReturn:
    """Run `command`, a script and its arguments, and exit with its exit code."""
    is_engine = not ENGINE_PROGRAMS.isdisjoint(map(os.path.basename, command[:2]))
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(_get_socket_path(is_engine=is_engine)):
            os.execv(sys.executable, [sys.executable, "-P", *command])
        socket.send_fds(connection, [b"\0"], STANDARD_STREAMS)
        connection.sendall(json.dumps([command, dict(os.environ), str(Path.cwd())]).encode())
        connection.shutdown(socket.SHUT_WR)
        exit_code = connection.recv(1)
    sys.exit(exit_code[0] if exit_code else 1)


def main(arguments: list[str]) -> None:
    if arguments[0] != "--serve":
        run_client(arguments)
    # macOS's system libraries do not support a fork without an exec.
    client_command = start_servers() if sys.platform == "linux" else None
    sys.argv = client_command or arguments[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
