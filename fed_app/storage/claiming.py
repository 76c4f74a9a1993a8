"""Initializes the directory of a new run, or validates that a run can be resumed in it."""

from collections.abc import Collection
from pathlib import Path

from fed_app.config.scenario import Scenario
from fed_app.config.settings import to_scenario, to_settings
from fed_app.storage.changes import CONTROL_KEYS
from fed_app.storage.data_record import has_fingerprint, verify_data
from fed_app.storage.import_guard import check_import_locations
from fed_app.storage.run_directory import CHANGES_FILE, SCENARIO_FILE, RunDirectory

RESUME_KEYS = ("rounds", "history-megabytes", *CONTROL_KEYS)


def claim_run(
    scenario: Scenario, out: Path | None, *, resume: bool, adjustable: Collection[str] = ()
) -> RunDirectory:
    """Create or reopen `out`. A resume may change `RESUME_KEYS`, `data.path` and `adjustable`."""
    if not (resume and out and (out.expanduser() / SCENARIO_FILE).exists()):
        return RunDirectory.claim_for_scenario(scenario, out, resume=resume)
    run_directory = RunDirectory(out.expanduser().resolve())
    run_directory.check_holds_run()
    check_import_locations(scenario.import_paths, run_directory.path)
    saved = run_directory.scenario
    is_moved = scenario.data.path != saved.data.path and has_fingerprint(run_directory)
    keys = [*RESUME_KEYS, *adjustable, *["data.path"] * is_moved]
    unchanged = {key: value for key, value in to_settings(saved).items() if key in keys}
    RunDirectory.claim_for_scenario(
        to_scenario(to_settings(scenario) | unchanged), out, resume=True
    )
    # For an unfinished run with the same `data.path`, the server verifies the data fingerprint,
    # which avoids loading the dataset twice.
    if is_moved or run_directory.finished:
        verify_data([(run_directory, scenario.data)])
    # Imported here, since it loads NumPy, which a new run does not need.
    from fed_app.storage.extension import change_round_count, change_settings

    if scenario.rounds != saved.rounds:
        change_round_count(run_directory, scenario)
    elif scenario != saved or (run_directory.path / CHANGES_FILE).exists():
        change_settings(run_directory, scenario)
    return run_directory
