"""Prepares and executes one run, for both the CLI and the Python API."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from fed_app.config.scenario import Scenario
from fed_app.config.settings import Settings, to_scenario
from fed_app.errors import FedwardError
from fed_app.simulation.component_checks import check_components
from fed_app.simulation.launcher import launch_runs
from fed_app.simulation.presets import PRESETS, read_settings
from fed_app.storage.claiming import claim_run
from fed_app.storage.data_record import read_data_record
from fed_app.storage.import_guard import (
    allow_component_imports,
    check_code_confirmed,
    check_import_locations,
    get_code_settings,
    isolate_imports,
)
from fed_app.storage.locking import lock_directory
from fed_app.storage.run_directory import LOG_FILE, SCENARIO_FILE, RunDirectory


def prepare_run(
    source: str | None, overrides: Settings, out: Path | None, resume: bool
) -> RunDirectory:
    """Validate `source` with `overrides`, and create or reopen the run directory `out`.

    With `resume`, `source` defaults to the scenario in `out`.
    """
    out = out and out.expanduser().resolve()
    if source is None and resume and out:
        RunDirectory(out).check_holds_run()
        source = str(out / SCENARIO_FILE)
    if resume and out and (out / SCENARIO_FILE).exists():
        _check_simulation(RunDirectory(out))
    source = source or "demo"
    scenario = to_scenario(read_settings(source) | overrides)
    if source not in PRESETS:
        _check_source(scenario, Path(source).expanduser(), overrides, out if resume else None)
    if out:
        check_import_locations(scenario.import_paths, out)
    with allow_component_imports(out, has_import_paths=bool(scenario.import_paths)):
        check_components(scenario)
        if resume:
            # Resuming can call the dataset's reader to verify the fingerprint.
            return claim_run(scenario, out, resume=True)
    return claim_run(scenario, out, resume=False)


def _check_simulation(run_directory: RunDirectory) -> None:
    run_directory.check_holds_run()
    if (record := read_data_record(run_directory)) and record.deployed:
        raise FedwardError(
            f"{run_directory.path} holds a deployment. Resume it as one, with `flwr run`."
        )


def _check_source(
    scenario: Scenario, source: Path, overrides: Settings, resumed_directory: Path | None
) -> None:
    """Raise if `source` is a run's scenario with unconfirmed code settings or local modules."""
    directory = source.parent.resolve()
    if source.name == SCENARIO_FILE and (
        directory == resumed_directory or RunDirectory(directory).has_results()
    ):
        check_code_confirmed(get_code_settings(scenario), overrides, source)
        check_import_locations(scenario.import_paths, directory)


def complete_run(
    run_directory: RunDirectory,
    workers: int | None = None,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Run the remaining rounds and write the report. Raises `FedwardError` if the run fails."""
    log_path = run_directory.path / LOG_FILE

    def poll_run() -> None:
        # Import Matplotlib while Flower starts, instead of after the last round.
        import_module("fed_app.reporting.report.run_page")
        on_poll()

    with isolate_imports(run_directory.path):
        with lock_directory(run_directory.path, file_name=SCENARIO_FILE):
            launch_runs([run_directory], log_path, workers=workers, on_poll=poll_run)
        if not run_directory.finished:
            raise FedwardError(
                f"{run_directory.error}\nFlower's log is {log_path}"
                f"{run_directory.describe_cancellation()}"
            )
        from fed_app.reporting.report import write_report

        write_report(run_directory.path)
