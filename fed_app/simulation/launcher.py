"""Executes a queue of runs in one `flwr run`, so that Flower and Ray start only once."""

import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import tomli_w

from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError
from fed_app.simulation import resources
from fed_app.simulation.socket_transport import uses_ray_cluster
from fed_app.simulation.superlink import POLL_INTERVAL_VARIABLE, Settings, start_private_superlink
from fed_app.storage.run_directory import RunDirectory
from fed_app.storage.status import ErrorKind, RunState

# An upper estimate of one worker's memory with PyTorch loaded.
WORKER_BYTES = 1 << 30
LOW_DISK_BYTES = 1 << 20
# Flower calls its workers from a `ThreadPoolExecutor` of the default size.
MAX_BUSY_WORKERS = min(32, (os.process_cpu_count() or 1) + 4)


def launch_runs(
    run_directories: Sequence[RunDirectory],
    log: Path,
    *,
    workers: int | None = None,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Execute each unfinished run, calling `on_poll` several times per second.

    A failed run's error is written to its directory. Raises only if Flower exits prematurely.
    """
    queue = deque(run_directory for run_directory in run_directories if not run_directory.finished)
    if queue and not find_spec("ray"):
        raise FedwardError(
            "A simulation needs Ray, which is not installed: it has no build for Python 3.15. "
            "Install Fedward under Python 3.14."
        )
    try:
        while queue:
            _process_queue(queue, log, workers, on_poll)
    except FedwardError as error:
        # Check the free disk space, since a full disk also prevents writing error logs.
        if shutil.disk_usage(log.parent).free < LOW_DISK_BYTES:
            raise FedwardError(f"The disk of {log.parent} is full.") from error
        raise


def _process_queue(
    queue: deque[RunDirectory], log: Path, workers: int | None, on_poll: Callable[[], None]
) -> None:
    """Start Flower and pop completed runs from `queue`. Return early if a worker crashes."""
    for run_directory in queue:
        run_directory.clear_error()
    scenarios = [run_directory.scenario for run_directory in queue]
    needs_restart = False

    def poll_queue() -> bool:
        """Pop completed runs from `queue`, and return whether Flower should keep running."""
        nonlocal needs_restart
        while queue and not needs_restart:
            status = queue[0].read_status()
            if status.state is RunState.WAITING:
                break
            queue.popleft()
            # Flower does not restart a crashed worker, so the remaining runs require a restart.
            needs_restart = status.error_kind is ErrorKind.WORKER_LOST and bool(queue)
        if not needs_restart:
            on_poll()
        return bool(queue) and not needs_restart

    # With multiple queued runs, poll once per second: shorter intervals reduce start-up latency but
    # increase CPU usage.
    poll_environment = {POLL_INTERVAL_VARIABLE: "1"} if len(queue) > 1 else {}
    environment = _build_import_environment(scenarios) | poll_environment
    with start_private_superlink(environment) as superlink:
        app = _write_app(superlink.home / "app", queue)
        federation = _build_federation_config(scenarios, workers, superlink.environment)
        superlink.stream_run(app, federation, log, should_continue=poll_queue)
    if poll_queue():
        log_tail = "\n".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-12:])
        raise FedwardError(f"Flower stopped before the end. Its log, {log}, ends:\n{log_tail}")


def _write_app(app: Path, run_directories: Sequence[RunDirectory]) -> Path:
    """Write a Flower app that runs the installed package on `run_directories`."""
    app_config = {
        "publisher": "fedward",
        "components": {
            "serverapp": "fed_app.server_app:app",
            "clientapp": "fed_app.client_app:app",
        },
        "config": {"queue": str(app.with_name("queue.json"))},
    }
    package = metadata("fedward")
    project = {
        "name": "fedward",
        "version": package["Version"],
        "description": package["Summary"],
        "license": package["License-Expression"],
    }
    app.mkdir()
    app.with_name("queue.json").write_text(
        json.dumps([str(run_directory.path) for run_directory in run_directories])
    )
    (app / "pyproject.toml").write_text(
        tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app_config}}}), encoding="utf-8"
    )
    return app


def _build_import_environment(scenarios: Sequence[Scenario]) -> dict[str, str]:
    """Prepend the working directory to PYTHONPATH if a scenario has an import path."""
    if not any(scenario.import_paths for scenario in scenarios):
        return {}
    entries = [str(Path.cwd()), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, entries))}


def _build_federation_config(
    scenarios: Sequence[Scenario], workers: int | None, environment: Mapping[str, str] | None = None
) -> Settings:
    federation: dict[str, int | float] = {"client-resources-num-cpus": 1}
    participant_count = max(
        scenario.count_clients(scenario.participation) for scenario in scenarios
    )
    if uses_ray_cluster():
        if resources.count_cluster_gpus(scenarios, environment):
            federation["client-resources-num-gpus"] = resources.CLUSTER_GPU_SHARE
        # The cluster's size is unknown here. With several batches per worker, Flower's queue
        # balances the load.
        return federation | {"num-supernodes": min(participant_count, 4 * MAX_BUSY_WORKERS)}
    gpu_bytes = resources.get_local_gpu_memory(scenarios)
    workers = workers or min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        max(psutil.virtual_memory().available // WORKER_BYTES - 1, 1),
        resources.limit_worker_count(participant_count, scenarios, gpu_bytes),
    )
    federation["num-supernodes"] = min(workers, MAX_BUSY_WORKERS)
    federation["init-args-num-cpus"] = workers
    if gpu_bytes:
        share = resources.compute_gpu_share(workers, len(gpu_bytes))
        federation["client-resources-num-gpus"] = share
    return federation
