"""Tests that another local user cannot submit tasks to a simulation or read its state.

If the tests run as root, the client runs under another uid. Otherwise it runs without the
simulation's credentials, and file access is inferred from permission bits.
"""

import json
import os
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import psutil
import pytest

from fed_app.config.settings import to_scenario
from fed_app.simulation.launcher import launch_runs
from fed_app.storage.run_directory import RunDirectory

CLIENT_SCRIPT = Path(__file__).with_name("unauthenticated_client.py")


class InspectionFinishedError(Exception):
    """Raised from the launcher's callback to stop the simulation."""


def is_accessible_by_mode(path):
    """Return whether the modes of `path` and its parents let other users open it."""
    return bool(path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)) and all(
        parent.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for parent in path.parents
    )


def inspect_processes(processes, files):
    """Run the unauthenticated client on each listening socket of `processes`, and on `files`."""
    addresses, socket_paths, command_lines, ray_tokens = set(), set(), [], set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            command_lines.append(" ".join(process.cmdline()))
            ray_tokens.add(process.environ().get("RAY_AUTH_TOKEN"))
            socket_paths |= {unix.laddr for unix in process.net_connections("unix") if unix.laddr}
            addresses |= {
                (tcp.laddr.ip.removeprefix("::ffff:"), tcp.laddr.port)
                for tcp in process.net_connections("tcp")
                if tcp.status == psutil.CONN_LISTEN
            }
    paths = [*socket_paths, *map(str, files)]
    targets = {
        "addresses": [f"{host}:{port}" for host, port in addresses if host == "127.0.0.1"],
        "paths": paths if os.geteuid() == 0 else [],
    }
    output = subprocess.check_output(
        [sys.executable, CLIENT_SCRIPT],
        input=json.dumps(targets),
        text=True,
        env=os.environ | {"no_proxy": "127.0.0.1"},
        timeout=300,
    )
    results = json.loads(output)
    accessible = results["paths"] or {path: is_accessible_by_mode(Path(path)) for path in paths}
    return SimpleNamespace(
        hosts={host for host, _ in addresses},
        http_statuses=results["http"],
        grpc_statuses=results["grpc"],
        socket_access={path: accessible[path] for path in socket_paths},
        file_access={path.name: accessible[str(path)] for path in files},
        command_lines=command_lines,
        ray_tokens=ray_tokens - {None},
    )


@pytest.fixture(scope="module")
def inspection(tiny_settings):
    """Return another user's access results for a simulation in a world-readable directory."""
    existing_processes = set(psutil.Process().children(recursive=True))
    # Use /tmp, since pytest's temporary directory already denies access to other users.
    with TemporaryDirectory(dir="/tmp") as name:
        public_file = Path(name, "public.txt")
        public_file.touch()
        public_file.chmod(0o644)
        public_file.parent.chmod(0o755)
        run = RunDirectory.claim_for_scenario(
            to_scenario(tiny_settings | {"rounds": 1000}), Path(name, "run")
        )
        checkpoint = run.path / "checkpoint.npz"

        def inspect_after_first_round():
            if checkpoint.exists():
                processes = set(psutil.Process().children(recursive=True)) - existing_processes
                result = inspect_processes(processes, [checkpoint, public_file])
                raise InspectionFinishedError(result)

        with pytest.raises(InspectionFinishedError) as finished:
            launch_runs([run], run.path / "log", workers=1, on_poll=inspect_after_first_round)
    return finished.value.args[0]


def test_ports_are_bound_to_loopback(inspection):
    assert inspection.hosts == {"127.0.0.1"}


def test_http_ports_reject_control_requests(inspection):
    # Ray's runtime environment agent is the only HTTP server that listens on a TCP port.
    assert list(inspection.http_statuses.values()) == [[401, 401]]


def test_grpc_ports_require_token(inspection):
    statuses = inspection.grpc_statuses.values()
    assert [set(methods.values()) for methods in statuses] == [{"UNAUTHENTICATED"}] * len(statuses)
    services = {method.partition("/")[0] for methods in statuses for method in methods}
    assert services >= {"JobInfoGcsService", "NodeManagerService", "CoreWorkerService"}


def test_unix_sockets_are_inaccessible(inspection):
    access = {Path(path).name: allowed for path, allowed in inspection.socket_access.items()}
    names = "superlink.sock", "flower.sock", "engine.sock", "raylet", "plasma_store"
    assert access == dict.fromkeys(names, False)


def test_checkpoint_is_unreadable(inspection):
    assert inspection.file_access == {"checkpoint.npz": False, "public.txt": True}


def test_command_lines_contain_no_token(inspection):
    (ray_token,) = inspection.ray_tokens
    assert any("flwr-simulation" in line for line in inspection.command_lines)
    assert not [line for line in inspection.command_lines if ray_token in line or "--token" in line]
