"""Mirrors `rounds.csv` as TensorBoard events. The run itself never reads or writes them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from fed_app.errors import FedwardError
from fed_app.storage.run_directory import SCENARIO_FILE, RunDirectory
from fed_app.storage.status import RunState

EVENTS_FILE = "tensorboard/events.out.tfevents.fedward"


def check_tensorboard_installed() -> None:
    """Raise `FedwardError` if the `tensorboard` extra is not installed."""
    if not find_spec("tensorboard"):
        raise FedwardError(
            "TensorBoard events need the tensorboard extra. "
            "In Fedward's repository, run: pip install '.[tensorboard]'"
        )


class EventWriter:
    """Writes one event per row of a run's `rounds.csv`, with the round as its step.

    The first write truncates `EVENTS_FILE`, so a resumed run has no duplicate steps. The file keeps
    its inode and each record its offset, so a running TensorBoard continues to read it.
    """

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self._row_count = 0
        self._elapsed_seconds = 0.0

    def write_new_rounds(self) -> None:
        """Append the rows that were recorded since the last call."""
        if not (rows := self.run_directory.read_rounds()[self._row_count :]):
            return
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        start_time = (self.run_directory.path / SCENARIO_FILE).stat().st_mtime
        path = self.run_directory.path / EVENTS_FILE
        path.parent.mkdir(exist_ok=True)
        with open(path, "ab" if self._row_count else "wb", opener=_open_without_symlink) as file:
            records = RecordWriter(file)
            for row in rows:
                self._elapsed_seconds += row["seconds"] or 0
                event = Event(step=row.pop("round"), wall_time=start_time + self._elapsed_seconds)
                for column, value in row.items():
                    if value is not None:
                        event.summary.value.add(tag=column, simple_value=value)
                records.write(event.SerializeToString())
        self._row_count += len(rows)


def _open_without_symlink(name: str, flags: int) -> int:
    # In a run directory from elsewhere, a symlink could point to any of the user's files.
    return os.open(name, flags | os.O_NOFOLLOW, 0o666)


def create_event_updater(run_directories: Iterable[RunDirectory]) -> Callable[[], None]:
    """Return a function that writes the new rounds of runs that are executed in this order."""
    writers = deque(map(EventWriter, run_directories))

    def update_events() -> None:
        while writers:
            # Read the status first, so that no round is recorded between the rows and the status.
            is_waiting = writers[0].run_directory.read_status().state is RunState.WAITING
            writers[0].write_new_rounds()
            if is_waiting:
                return
            writers.popleft()

    return update_events


@contextmanager
def watch_events(
    run_directories: Iterable[RunDirectory],
    on_poll: Callable[[], None] = lambda: None,
    *,
    enabled: bool,
) -> Iterator[Callable[[], None]]:
    """Yield a function that calls `on_poll` and, if `enabled`, updates the runs' events."""
    update_events = create_event_updater(run_directories if enabled else [])

    def poll_runs() -> None:
        on_poll()
        update_events()

    yield poll_runs
    # The launcher does not poll if every run had already finished.
    update_events()
