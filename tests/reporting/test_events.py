import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from fed_app import api, cli
from fed_app.errors import FedwardError
from fed_app.reporting.events import EVENTS_FILE, EventWriter, create_event_updater
from fed_app.storage.run_directory import ROUNDS_FILE, SCENARIO_FILE, RunDirectory
from fed_app.storage.status import ErrorKind


def read_scalars(path, tag):
    events = EventAccumulator(str((path / EVENTS_FILE).parent), purge_orphaned_data=False)
    return [(event.step, event.value) for event in events.Reload().Scalars(tag)]


def write_rounds(path, *losses):
    path.mkdir(exist_ok=True)
    (path / SCENARIO_FILE).touch()
    rows = [f"{number},{loss},1.5\n" for number, loss in enumerate(losses, 1)]
    (path / ROUNDS_FILE).write_text("round,loss,seconds\n" + "".join(rows))
    return RunDirectory(path)


def test_event_writer_appends_new_rounds_and_skips_empty_cells(tmp_path):
    writer = EventWriter(write_rounds(tmp_path))
    writer.write_new_rounds()
    assert not (tmp_path / EVENTS_FILE).parent.exists()
    for losses in [4.0], [4.0], [4.0, "", 2.0]:
        write_rounds(tmp_path, *losses)
        writer.write_new_rounds()
    assert read_scalars(tmp_path, "loss") == [(1, 4.0), (3, 2.0)]


def test_event_writer_replaces_uncommitted_round_after_resume(tmp_path):
    EventWriter(write_rounds(tmp_path, 4.0, 9.0)).write_new_rounds()
    EventWriter(write_rounds(tmp_path, 4.0, 3.0, 2.0)).write_new_rounds()
    assert read_scalars(tmp_path, "loss") == [(1, 4.0), (2, 3.0), (3, 2.0)]


def test_event_writer_does_not_follow_symlink(tmp_path):
    run_directory = write_rounds(tmp_path, 4.0)
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / EVENTS_FILE).parent.mkdir()
    (tmp_path / EVENTS_FILE).symlink_to(tmp_path / "notes.txt")
    with pytest.raises(OSError, match="symbolic link"):
        EventWriter(run_directory).write_new_rounds()
    assert (tmp_path / "notes.txt").read_text() == "notes"


def test_event_updater_continues_after_failed_run(tmp_path):
    failed, running = write_rounds(tmp_path / "a", 4.0), write_rounds(tmp_path / "b", 3.0)
    failed.write_error(ErrorKind.RUN_ERROR, "diverged")
    create_event_updater([failed, running])()
    assert [read_scalars(run.path, "loss") for run in (failed, running)] == [[(1, 4.0)], [(1, 3.0)]]


def test_tensorboard_option_applies_to_finished_run_without_changing_it(
    reference_run, read_results, tmp_path
):
    path = reference_run.path.copy(tmp_path / "run")
    api.run(out=path, resume=True, tensorboard=True)
    events = (path / EVENTS_FILE).read_bytes()
    steps, values = zip(*read_scalars(path, "asr"), strict=True)
    assert steps == (1, 2, 3, 4, 5)
    assert values == pytest.approx(reference_run.rounds["asr"].tolist())
    (path / EVENTS_FILE).unlink()
    assert CliRunner().invoke(cli.app, ["report", str(path), "--tensorboard"]).exit_code == 0
    assert (path / EVENTS_FILE).read_bytes() == events
    assert read_results(path) == read_results(reference_run.path)


def test_run_without_tensorboard_extra_fails_before_writing(tmp_path, monkeypatch):
    monkeypatch.setattr("fed_app.reporting.events.find_spec", lambda _: None)
    with pytest.raises(FedwardError, match=r"\[tensorboard\]"):
        api.run(out=tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()
