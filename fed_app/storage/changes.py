"""`changes.csv`: an operator's changes to a run, each with the first round that it affects."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from fed_app.config.groups.fields import split_list
from fed_app.config.scenario import Scenario
from fed_app.config.settings import to_settings
from fed_app.errors import FedwardError
from fed_app.storage.run_directory import CHANGES_FILE, RunDirectory

CONTROL_KEYS = ("defense.mode", "defense.trusted-nodes", "defense.blocked-nodes")
ROLLBACK_KEY = "rollback"


class Change(NamedTuple):
    """A row. For `ROLLBACK_KEY`, `old` is the original run's directory and `new` the round."""

    round: int
    time: str
    setting: str
    old: str
    new: str

    @classmethod
    def create(cls, first_round: int, setting: str, old: str, new: str) -> Change:
        """Return a change with the current time."""
        return cls(first_round, datetime.now(UTC).isoformat(timespec="seconds"), setting, old, new)


def get_controls(scenario: Scenario) -> dict[str, str]:
    """Return the values of `CONTROL_KEYS`, with sorted ids and without whitespace."""
    settings = to_settings(scenario)
    return {key: ",".join(sorted(set(split_list(settings[key], ",")))) for key in CONTROL_KEYS}


def read_changes(run_directory: RunDirectory) -> list[Change]:
    """Return the changes in chronological order."""
    rows = run_directory.read_table(CHANGES_FILE, Change._fields)
    if not all(row[0].isdecimal() for row in rows):
        raise FedwardError(f"{run_directory.path / CHANGES_FILE} has a row without a round number.")
    return [Change(int(first_round), *cells) for first_round, *cells in rows]


def write_changes(run_directory: RunDirectory, changes: Iterable[Change]) -> None:
    run_directory.write_table(CHANGES_FILE, Change._fields, changes)


def find_controls(run_directory: RunDirectory, server_round: int) -> dict[str, str]:
    """Return the values of `CONTROL_KEYS` with which `server_round` ran."""
    controls = get_controls(run_directory.scenario)
    for change in reversed(read_changes(run_directory)):
        if change.round > server_round and change.setting in controls:
            controls[change.setting] = change.old
    return controls


def save_scenario(run_directory: RunDirectory, scenario: Scenario, last_round: int) -> None:
    """Save `scenario`, and record how its controls differ from those of `last_round`.

    The changes that no round has used yet are replaced. So the next resume corrects a crash
    between the two writes.
    """
    recorded, controls = read_changes(run_directory), find_controls(run_directory, last_round)
    changes = [
        change
        for change in recorded
        if change.round <= last_round + (change.setting == ROLLBACK_KEY)
    ]
    times = {(change.round, *change[2:]): change.time for change in recorded}
    for key, value in get_controls(scenario).items():
        if value != controls[key] and (last_round or changes):
            change = Change.create(last_round + 1, key, controls[key], value)
            changes.append(
                change._replace(time=times.get((change.round, *change[2:]), change.time))
            )
    if changes != recorded:
        write_changes(run_directory, changes)
    run_directory.write_scenario(scenario)
