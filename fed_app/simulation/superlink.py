"""Starts a SuperLink with owner-only access, no telemetry and cleanup of child processes."""

import os
import secrets
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from fed_app.errors import FedwardError
from fed_app.simulation.socket_transport import SOCKET_NAME, uses_ray_cluster, wrap_command

START_TIMEOUT_SECONDS = 120
# Flower requires a TCP port, but `socket_transport` replaces it with a Unix socket.
PLACEHOLDER_PORT = 1
POLL_INTERVAL_VARIABLE = "FLWR_SUPEREXEC_TASK_POLL_INTERVAL"
Settings = Mapping[str, bool | int | float | str]
TELEMETRY_OFF_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}


def _build_ray_environment(home: Path) -> dict[str, str]:
    """Return environment variables for `RAY_ADDRESS`'s cluster or a private local cluster."""
    if uses_ray_cluster():
        # Ray's default token path is relative to HOME, which `build_private_environment` replaces.
        token_path = Path.home() / ".ray" / "auth_token"
        defaults = {
            # Joining an existing cluster requires a routable IP address instead of loopback.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_TMPDIR": tempfile.gettempdir(),
            **({"RAY_AUTH_TOKEN_PATH": str(token_path)} if token_path.exists() else {}),
        }
        return {name: os.environ.get(name, default) for name, default in defaults.items()}
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Binds Ray to the loopback interface.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Use `home`: Ray's session directory is world-writable and its sockets are unauthenticated.
        "RAY_TMPDIR": str(home),
        # With `ray[default]`, three Prometheus exporters serve unauthenticated requests. The
        # autoscaler and dashboard exporters have no disable flag, so port -1 prevents their start.
        "RAY_enable_metrics_collection": "0",
        "AUTOSCALER_METRIC_PORT": "-1",
        "DASHBOARD_METRIC_PORT": "-1",
    }


def build_private_environment(home: Path) -> dict[str, str]:
    """Return an environment that confines Flower's and Ray's files to `home`, without telemetry."""
    # Ray queries cloud metadata addresses unless this file exists in HOME.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
        **os.environ,
        **_build_ray_environment(home),
        "HOME": str(home),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "no_proxy": ",".join(["127.0.0.1", "localhost", os.environ.get("no_proxy", "")]),
        "FLWR_HOME": str(home),
        "FLWR_INTERNAL_GRPC_CONTROL_API": "0",
        **TELEMETRY_OFF_ENVIRONMENT,
        POLL_INTERVAL_VARIABLE: "0.2",
        # Disable worker prestart: Flower's actors cannot use those workers, and it delays start-up.
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_worker_prestart": "0",
        # Inline arguments up to 4 MiB: Ray's object store adds about 5 ms per message.
        "RAY_max_direct_call_object_size": str(4 << 20),
        "PYTHONUNBUFFERED": "1",
    }


def find_free_port() -> int:
    """Return an unused loopback TCP port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class SuperLink:
    """A running SuperLink, and the environment of its processes and clients."""

    home: Path
    environment: dict[str, str]

    def stream_run(
        self,
        app: Path,
        federation: Settings,
        log: Path,
        *,
        run_config: Settings | None = None,
        should_continue: Callable[[], bool] = lambda: True,
    ) -> None:
        """Append the output of `flwr run` to `log` until it exits or `should_continue` is false."""
        federation_config = " ".join(f"{key}={value}" for key, value in federation.items())
        command = ["flwr", "run", str(app), "--stream", "--federation-config", federation_config]
        if run_config:
            overrides = self.home / "run-config.toml"
            overrides.write_text(tomli_w.dumps(run_config), encoding="utf-8")
            command += ["--run-config", str(overrides)]
        command, environment = wrap_command(command, self.environment)
        with (
            log.open("ab") as output,
            subprocess.Popen(command, env=environment, stdout=output, stderr=output) as flwr,
        ):
            try:
                while flwr.poll() is None and should_continue():
                    time.sleep(0.1)
            finally:
                flwr.kill()


@contextmanager
def start_private_superlink(
    extra_environment: Mapping[str, str] | None = None,
) -> Iterator[SuperLink]:
    """Start a SuperLink for simulations, and terminate its process tree on exit."""
    # Use /tmp instead of TMPDIR, since Unix socket paths are limited to about 100 bytes. Mode 0700
    # denies other users access to Flower's socket and Ray's session directory.
    home = Path(tempfile.mkdtemp(prefix="fedward-", dir="/tmp"))
    environment = build_private_environment(home) | dict(extra_environment or {})
    connection = {"address": f"127.0.0.1:{PLACEHOLDER_PORT}", "insecure": True}
    config = {"superlink": {"default": "private", "private": connection}}
    (home / "config.toml").write_text(tomli_w.dumps(config))
    watchdog = [sys.executable, "-P", "-m", "fed_app.simulation.watchdog", str(home)]
    daemon, daemon_environment = wrap_command(
        ["flower-superlink", "--insecure", "--simulation", "--port", str(PLACEHOLDER_PORT)],
        environment,
    )
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            watchdog + daemon,
            env=daemon_environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            if not _wait_for_socket(process, home / SOCKET_NAME):
                output.seek(0)
                startup_log = output.read().decode(errors="replace")
                raise FedwardError(f"Flower's SuperLink did not start:\n{startup_log}")
            yield SuperLink(home, environment)
        finally:
            process.communicate()


def _wait_for_socket(process: subprocess.Popen[bytes], socket_path: Path) -> bool:
    """Return whether `socket_path` accepts a connection before `process` exits or a timeout."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(socket_path)) == 0:
                return True
        time.sleep(0.02)
    return False
