"""A SuperLink and SuperNodes on one machine, with TLS and node authentication."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import tomli_w
from credentials import write_certificate, write_node_key

from fed_app.errors import FedwardError
from fed_app.simulation.superlink import Settings, build_private_environment, find_free_port

CHECKOUT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 300


class Host(NamedTuple):
    """An IP address, and the prefix that makes a command run in its network namespace."""

    address: str
    command_prefix: tuple[str, ...] = ()


LOOPBACK = Host("127.0.0.1")


def _build_environment(home: Path) -> dict[str, str]:
    # The processes share one machine, so each uses one thread and Flower's default poll interval.
    overrides = {"OMP_NUM_THREADS": "1", "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "1"}
    return build_private_environment(home) | overrides


def _format_settings(settings: Settings) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())


class Daemon:
    """A process with its own home directory. A watchdog kills its tree when the parent exits."""

    def __init__(
        self,
        directory: Path,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        home = Path(tempfile.mkdtemp(dir=directory))
        self._log = directory / f"{name}.log"
        with self._log.open("wb") as log:
            self.watchdog = subprocess.Popen(
                [sys.executable, "-m", "fed_app.simulation.watchdog", str(home), *command],
                cwd=directory,
                env=_build_environment(home) | dict(environment or {}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Poll until `condition()` is true. Raise with the log text on an exit or a timeout."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            has_exited = self.watchdog.poll() is not None
            if condition():
                return
            if has_exited or time.monotonic() > deadline:
                cause = "exited" if has_exited else f"timed out after {TIMEOUT_SECONDS} s"
                raise FedwardError(f"{self._log.stem} {cause}. Its log:\n{self.log}")
            time.sleep(0.05)

    def wait_for_log(self, text: str, count: int = 1) -> None:
        """Wait until the log contains `text` at least `count` times."""
        self.wait_until(lambda: self.log.count(text) >= count)

    def kill(self) -> None:
        """Kill the process tree without a graceful shutdown."""
        if self.watchdog.poll() is None:
            self.watchdog.communicate()


class Fleet:
    """Runs the commands of docs/deployment.md in `directory`, with the SuperLink on `server`."""

    def __init__(self, directory: Path, cleanup: ExitStack, server: Host = LOOPBACK) -> None:
        self.directory = directory
        self.server = server
        self._cleanup = cleanup
        self.superlink_port = self.fleet_port = find_free_port()
        self.run_log = directory / "run.log"
        # Copy the package, since `flwr run` takes seconds to scan a checkout's .venv.
        self.app = shutil.copytree(CHECKOUT / "fed_app", directory / "app" / "fed_app").parent
        shutil.copy(CHECKOUT / "pyproject.toml", self.app)
        self.certificate = directory / "server.pem"
        write_certificate(self.certificate, directory / "server.key", server.address)
        address = f"127.0.0.1:{self.superlink_port}"
        connection = {"address": address, "root-certificates": str(self.certificate)}
        config = {"superlink": {"default": "fleet", "fleet": connection}}
        (directory / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")

    def _start_daemon(
        self, name: str, prefix: Sequence[str], command: str, *arguments: str
    ) -> Daemon:
        daemon = Daemon(self.directory, name, [*prefix, *command.split(), *arguments])
        self._cleanup.callback(daemon.kill)
        return daemon

    def start_superlink(self, *options: str) -> Daemon:
        """Start the SuperLink. Without `--database`, node registrations are lost when it exits."""
        superlink = self._start_daemon(
            "superlink",
            [*self.server.command_prefix, sys.executable],
            "-m fed_app.server.superlink --ssl-ca-certfile server.pem --ssl-certfile server.pem "
            "--ssl-keyfile server.key --enable-supernode-auth "
            f"--disable-runtime-dependency-installation --port {self.superlink_port}",
            *options,
        )
        superlink.wait_for_log("Uvicorn running on")
        return superlink

    def start_proxy(self) -> None:
        """Start nginx as a reverse proxy for nodes that are started afterwards."""
        self.fleet_port = find_free_port()
        config = Path(__file__).with_name("nginx.conf").read_text(encoding="utf-8")
        config = config.replace("127.0.0.1:8000", f"127.0.0.1:{self.superlink_port}")
        config = config.replace("listen 8443", f"listen {self.server.address}:{self.fleet_port}")
        (self.directory / "nginx.conf").write_text(config, encoding="utf-8")
        proxy = self._start_daemon(
            "nginx", self.server.command_prefix, "nginx -c nginx.conf -p", str(self.directory)
        )
        proxy.wait_until((self.directory / "nginx.pid").exists)

    def write_key_pair(self, name: str) -> None:
        """Write the key pair of the node `name`."""
        write_node_key(self.directory / name, self.directory / f"{name}.pub")

    def register_node(self, name: str) -> str:
        """Create and register a key pair for the node `name`, and return its node id."""
        self.write_key_pair(name)
        reply = json.loads(
            self.run_flwr("supernode", "register", f"{name}.pub", "--format", "json")
        )
        return str(reply["node-id"])

    def start_node(self, name: str, config: Settings, host: Host = LOOPBACK) -> Daemon:
        """Start the SuperNode `name` on `host`, with its key and the node config `config`."""
        return self._start_daemon(
            name,
            [*host.command_prefix, sys.executable],
            f"-m fed_app.clients.supernode --superlink {self.server.address}:{self.fleet_port} "
            f"--root-certificates server.pem --auth-supernode-private-key {name} "
            f"--port {find_free_port()} --node-config",
            _format_settings(config),
        )

    def start_run(self, app: Path, settings: Settings) -> subprocess.Popen[bytes]:
        """Start `flwr run`, which writes to `run_log` and exits when the run ends."""
        command = ["flwr", "run", str(app), "--stream", "--run-config", _format_settings(settings)]
        with self.run_log.open("wb") as log:
            run = subprocess.Popen(
                [*self.server.command_prefix, *command],
                env=_build_environment(self.directory),
                stdout=log,
                stderr=log,
            )
        self._cleanup.enter_context(run)
        self._cleanup.callback(run.kill)
        return run

    def run_flwr(self, *arguments: str) -> str:
        """Run the `flwr` CLI with `arguments` and return its standard output."""
        return subprocess.check_output(
            [*self.server.command_prefix, "flwr", *arguments],
            cwd=self.directory,
            env=_build_environment(self.directory),
            text=True,
        )


@contextmanager
def create_loopback_fleet() -> Iterator[Fleet]:
    """A fleet in a temporary directory. On exit, its processes and files are removed."""
    with ExitStack() as cleanup:
        yield Fleet(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), cleanup)
