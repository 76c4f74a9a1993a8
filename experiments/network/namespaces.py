"""A private network of Linux namespaces: a router, and hosts that can reach only each other."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fleet import CHECKOUT, Host

from fed_app.errors import FedwardError

SUBNET_PREFIX = "10.77"
PROGRAMS = ("ip", "nft", "nsenter", "unshare")
# `cat` keeps a host's namespaces alive until the parent's pipe closes.
HOST_SCRIPT = 'mount -t tmpfs tmpfs /tmp && hostname "$0" && echo ready && exec cat'


def run_on_host(host: Host, *command: str) -> subprocess.CompletedProcess[str]:
    """Run `command` on `host`, and capture its output."""
    return subprocess.run(
        [*host.command_prefix, *command], capture_output=True, text=True, check=False
    )


def count_unroutable_destinations(host: Host) -> int:
    """Return how often `host` has looked up a route to an IPv4 address outside the network."""
    names, values, *_ = run_on_host(host, "cat", "/proc/net/snmp").stdout.splitlines()
    return int(values.split()[names.split().index("OutNoRoutes")])


class Network:
    """Moves this process into a new network namespace, which routes between the hosts.

    All interfaces and rules are in anonymous namespaces, which end with their processes.
    """

    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        os.unshare(os.CLONE_NEWNET)
        self.directory, self.cleanup = directory, cleanup
        self._host_count = 0
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self._configure_links("link set lo up")
        self._apply_rules(
            """table ip faults {
                counter offered {}
                counter lost {}
                chain partition { type filter hook forward priority 0; }
                chain loss { type filter hook forward priority 1; counter name offered; }
            }"""
        )

    def add_host(self, name: str) -> Host:
        """Create a host with its own network stack, host name and /tmp, and no default route."""
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", HOST_SCRIPT, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.cleanup.enter_context(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise FedwardError(f"Cannot create the namespaces of host {name!r}.")
        self._host_count += 1
        interface, subnet = f"veth{self._host_count}", f"{SUBNET_PREFIX}.{self._host_count}"
        prefix = ("nsenter", f"--target={holder.pid}", "--net", "--mount", "--uts", "--wd=.")
        self._configure_links(
            f"""link add name {interface} type veth peer name eth0 netns {holder.pid}
            address add {subnet}.1/24 dev {interface}
            link set {interface} up"""
        )
        # Without `gso_max_segs 1`, the router would see and drop aggregates of up to 64 KB.
        self._configure_links(
            f"""link set lo up
            address add {subnet}.2/24 dev eth0
            link set eth0 gso_max_segs 1 up
            route add {SUBNET_PREFIX}.0.0/16 via {subnet}.1""",
            prefix,
        )
        return Host(f"{subnet}.2", prefix)

    def add_packet_loss(self, probability: float) -> None:
        """Drop each packet between hosts independently with `probability`, in both directions."""
        self._apply_rules(
            f"add rule ip faults loss numgen random mod 10000 < {round(probability * 10000)} "
            "counter name lost drop"
        )

    def count_packets(self) -> tuple[int, int]:
        """Return how many packets `add_packet_loss` dropped, and how many it applied to."""
        entries = json.loads(subprocess.check_output(["nft", "--json", "list", "counters"]))
        counters = [entry["counter"] for entry in entries["nftables"] if "counter" in entry]
        counts = {counter["name"]: counter["packets"] for counter in counters}
        return counts["lost"], counts["offered"]

    def disconnect_host(self, host: Host, condition: str = "") -> None:
        """Drop the packets from and to `host` that match the nftables expression `condition`."""
        for field in "saddr", "daddr":
            self._apply_rules(
                f"add rule ip faults partition ip {field} {host.address} {condition} drop"
            )

    def reconnect_hosts(self) -> None:
        """Remove the rules of `disconnect_host`."""
        self._apply_rules("flush chain ip faults partition")

    def _configure_links(self, commands: str, prefix: tuple[str, ...] = ()) -> None:
        subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)

    def _apply_rules(self, rules: str) -> None:
        subprocess.run(["nft", "--file", "-"], input=rules, text=True, check=True)


@contextmanager
def create_network(log_directory: Path, *programs: str) -> Iterator[Network]:
    """A network whose hosts share a temporary directory. Its logs are copied to `log_directory`.

    Raises if any of `programs` is not installed.
    """
    if sys.platform != "linux" or os.geteuid():
        raise FedwardError("Creating network namespaces requires root on Linux.")
    if missing := [program for program in (*PROGRAMS, *programs) if not shutil.which(program)]:
        raise FedwardError(f"These programs are not on the PATH: {', '.join(missing)}.")
    for path in CHECKOUT, Path(sys.prefix).resolve():
        if path.is_relative_to("/tmp"):
            raise FedwardError(f"Move {path} out of /tmp, which is empty on each host.")
    # A configured HTTP proxy is unreachable from the hosts.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        os.environ["TMPDIR"] = "/tmp"
        cleanup.callback(_copy_logs, directory, log_directory)
        yield Network(directory, cleanup)


def _copy_logs(directory: Path, log_directory: Path) -> None:
    log_directory.mkdir(parents=True, exist_ok=True)
    for log in directory.glob("*.log"):
        shutil.copy(log, log_directory)
