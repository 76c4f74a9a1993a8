"""Saves the scenario of a resumed run: its controls, and an increase of `rounds` or its revert."""

from fed_app.config.scenario import Scenario
from fed_app.config.settings import to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.storage.changes import find_controls, get_controls, save_scenario
from fed_app.storage.checkpoints import recover_checkpoint
from fed_app.storage.locking import lock_directory
from fed_app.storage.run_directory import (
    CHECKPOINT_FILE,
    SCENARIO_FILE,
    SUMMARY_FILE,
    RunDirectory,
)
from fed_app.storage.sweep_results import belongs_to_sweep


def change_settings(run_directory: RunDirectory, scenario: Scenario) -> None:
    """Save `scenario`, whose `rounds` is unchanged. A finished run keeps its scenario."""
    with lock_directory(run_directory.path):
        is_finished = run_directory.finished
        last_round = scenario.rounds if is_finished else _read_committed_round(run_directory)
        if get_controls(scenario) != get_controls(run_directory.scenario):
            _check_not_in_sweep(run_directory, "its defense")
            if last_round == scenario.rounds:
                raise FedwardError(
                    f"The run in {run_directory.path} has completed its {last_round} rounds, so "
                    "a change of mode or nodes would have no effect. Also set a higher rounds, "
                    "or continue from an earlier round with `fedward rollback`."
                )
        if not is_finished:
            save_scenario(run_directory, scenario, last_round)


def _check_not_in_sweep(run_directory: RunDirectory, subject: str) -> None:
    if belongs_to_sweep(run_directory):
        raise FedwardError(
            f"{run_directory.path} belongs to a sweep, which identifies it by its settings, so "
            f"{subject} cannot change there. Copy it to another directory, and resume the copy."
        )


def change_round_count(run_directory: RunDirectory, scenario: Scenario) -> None:
    """Save `scenario` with a changed `rounds`. Raise if the new round count is not allowed.

    The write order ensures that a crash leaves an unfinished run with the previous `rounds`, which
    can be resumed.
    """
    path = run_directory.path
    _check_not_in_sweep(run_directory, "rounds")
    with lock_directory(path, file_name=SCENARIO_FILE), lock_directory(path):
        if scenario.rounds > run_directory.scenario.rounds:
            _extend_run(run_directory, scenario)
        else:
            _cancel_extension(run_directory, scenario)


def _extend_run(run_directory: RunDirectory, scenario: Scenario) -> None:
    committed_round = _read_committed_round(run_directory)
    if run_directory.finished:
        last_round = run_directory.read_summary()["round"]
        if committed_round != last_round:
            raise FedwardError(
                f"Cannot extend the run in {run_directory.path}: it has no {CHECKPOINT_FILE} of "
                f"round {last_round}. Start a new run from its model with model.checkpoint."
            )
        (run_directory.path / SUMMARY_FILE).replace(run_directory.get_summary_path(last_round))
    save_scenario(run_directory, scenario, committed_round)


def _cancel_extension(run_directory: RunDirectory, scenario: Scenario) -> None:
    earlier_summary = run_directory.get_summary_path(scenario.rounds)
    if not earlier_summary.exists() or _read_committed_round(run_directory) != scenario.rounds:
        raise FedwardError(
            f"{run_directory.path} holds another scenario: rounds is "
            f"{run_directory.scenario.rounds} there, not {scenario.rounds}. "
            "A resume can only increase it."
        )
    # No round has used the controls that were changed with the extension.
    controls = find_controls(run_directory, scenario.rounds)
    save_scenario(run_directory, to_scenario(to_settings(scenario) | controls), scenario.rounds)
    run_directory.clear_error()
    earlier_summary.replace(run_directory.path / SUMMARY_FILE)


def _read_committed_round(run_directory: RunDirectory) -> int:
    # Without a checkpoint, `recover_checkpoint` would delete the tables.
    has_checkpoint = (run_directory.path / CHECKPOINT_FILE).exists()
    checkpoint = recover_checkpoint(run_directory) if has_checkpoint else None
    return checkpoint.round if checkpoint else 0
