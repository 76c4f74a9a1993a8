"""The ServerApp, which executes scenarios and writes their run directories.

`fedward` passes a queue of run directories. Under plain `flwr run`, the run config is the scenario.
"""

import json
import os
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

from fed_app.config.settings import resolve_data_path, to_scenario
from fed_app.errors import FedwardError
from fed_app.reporting.operator_summary import describe_pending_changes
from fed_app.reporting.run_log import FlowerRunLogger
from fed_app.reporting.summaries import describe_run
from fed_app.server.deployment import DeployedFederation
from fed_app.server.federation import Federation
from fed_app.server.rounds import run_rounds
from fed_app.server.server_data import create_run_directory
from fed_app.server.simulation import SimulatedFederation, WorkerLostError, wait_for_nodes
from fed_app.storage.claiming import claim_run
from fed_app.storage.locking import lock_directory
from fed_app.storage.run_directory import RunDirectory
from fed_app.storage.status import ErrorKind
from fed_app.tasks.task import EVALUATION_THREAD_COUNT

FederationFactory = Callable[[RunDirectory], Federation]

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Execute the queue or the scenario that the run config specifies."""
    config = dict(context.run_config)
    # Derive `simulated` from the type of `grid`, so that no setting can override it.
    simulated = isinstance(grid, InMemoryGrid)
    create_federation = (
        _build_simulation_factory(grid) if simulated else partial(DeployedFederation, grid)
    )
    if simulated and "queue" in config:
        paths = json.loads(Path(str(config["queue"])).read_bytes())
        _execute_runs(create_federation, [RunDirectory(Path(path)) for path in paths])
        return
    name, resume = str(config.pop("out")), config.pop("resume") is True
    out, settings = Path(name) if name else None, resolve_data_path(config, Path.cwd())
    if simulated:
        run_directory = claim_run(to_scenario(settings), out, resume=resume)
    else:
        run_directory = create_run_directory(settings, out, resume=resume)
    print(f"Results go to {run_directory.path}", *describe_pending_changes(run_directory), sep="\n")
    _execute_runs(create_federation, [run_directory])
    if not run_directory.finished:
        raise FedwardError(run_directory.error)
    from fed_app.reporting.report import write_report

    write_report(run_directory.path)
    print(*describe_run(run_directory), sep="\n")


def _build_simulation_factory(grid: Grid) -> FederationFactory:
    """Return a federation factory that reuses the simulation's nodes for consecutive runs."""
    # Threads within an operation would vary the summation order.
    torch.set_num_threads(1)

    def create_federation(run_directory: RunDirectory) -> Federation:
        # There is one node per worker, and so per core that the simulation may use.
        EVALUATION_THREAD_COUNT.set(min(len(wait_for_nodes(grid)), os.process_cpu_count() or 1))
        return SimulatedFederation(grid, run_directory.scenario)

    return create_federation


def _execute_runs(
    create_federation: FederationFactory, run_directories: Sequence[RunDirectory]
) -> None:
    """Execute the runs in order. An error is recorded in its run directory and not raised."""
    for run_directory in run_directories:
        # Acquire the lock outside `try`, so that a run locked by another process is not marked as
        # failed.
        with lock_directory(run_directory.path):
            if run_directory.finished:
                continue
            try:
                run_directory.clear_error()
                run_rounds(run_directory, create_federation(run_directory), FlowerRunLogger())
            except Exception as error:
                if not isinstance(error, FedwardError):
                    traceback.print_exc()
                kind = _classify_error(error)
                message = repr(error) if kind is ErrorKind.UNEXPECTED else str(error)
                run_directory.write_error(kind, message)


def _classify_error(error: Exception) -> ErrorKind:
    if not isinstance(error, FedwardError | OSError):
        return ErrorKind.UNEXPECTED
    return ErrorKind.WORKER_LOST if isinstance(error, WorkerLostError) else ErrorKind.RUN_ERROR
