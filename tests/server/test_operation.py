"""An operator monitors, blocks and rolls back a deployment."""

import signal
import tomllib

import pytest
from flwr.supercore.error import ApiErrorCode, FlowerError

from fed_app.errors import FedwardError
from fed_app.reporting.operator_summary import describe_resume
from fed_app.reporting.saved_model import open_saved_model
from fed_app.reporting.summaries import describe_run
from fed_app.simulation.runner import prepare_run
from fed_app.storage.changes import read_changes
from fed_app.storage.checkpoints import recover_checkpoint
from fed_app.storage.rollback import roll_back_run
from fed_app.storage.run_directory import MODEL_FILE, RunDirectory

NODE = 12345678901234567890


def test_monitor_mode_trains_model_of_fedavg(run_deployment, grid):
    monitored = run_deployment(grid, {"defense.name": "mst-ad", "defense.mode": "monitor"})
    reference = run_deployment(grid, out="reference")
    assert (monitored.path / MODEL_FILE).read_bytes() == (reference.path / MODEL_FILE).read_bytes()
    assert all(row["would_exclude"] for row in monitored.read_rounds())
    assert any("enforce mode would exclude: client" in line for line in describe_run(monitored))
    assert not any("defense" in scenario for scenario in grid.sent_scenarios)


def test_rollback_keeps_secret_and_blocked_node_gets_no_message(run_deployment, grid, tmp_path):
    roll_back_run(run_deployment(grid, secret=b"first"), 1, tmp_path / "new")
    grid.message_counts.clear()
    overrides = {"defense.blocked-nodes": "12"}
    run = run_deployment(grid, overrides, out="new", resume=True, secret=b"second")
    assert recover_checkpoint(run).secret.strip() == b"first"
    assert {key[:2] for key in grid.message_counts} == {
        (n, r) for n in (11, 13, 14) for r in (2, 3)
    }
    assert [change.setting for change in read_changes(run)] == ["rollback", "defense.blocked-nodes"]
    with pytest.raises(FedwardError, match="holds a deployment"):
        prepare_run(None, {"rounds": 4}, run.path, resume=True)


def test_rollback_with_fewer_rounds_resumes_with_printed_settings(run_deployment, grid, tmp_path):
    source = run_deployment(grid)
    with pytest.raises(FedwardError, match="must be above --round, 1"):
        roll_back_run(source, 1, tmp_path / "new", round_count=1)
    _, *lines, _ = describe_resume(
        roll_back_run(source, 1, tmp_path / "new", round_count=2)
    ).splitlines()
    settings = tomllib.loads("\n".join(lines))
    run = run_deployment(grid, {"rounds": settings.pop("rounds")}, **settings)
    assert (run.path, run.read_summary()["round"]) == (tmp_path / "new", 2)
    assert source.scenario.rounds == 3


def test_unfinished_deployment_has_no_saved_model(run_deployment, grid, tmp_path):
    run = roll_back_run(run_deployment(grid), 1, tmp_path / "new")
    expected = r"(?s)no finished run.*repeat the original `flwr run`"
    with pytest.raises(FedwardError, match=expected), open_saved_model(run, run.scenario, None):
        pass


def test_unquoted_id_error_names_quotes(run_deployment, grid):
    with pytest.raises(FedwardError, match="should be a valid string, in quotes"):
        run_deployment(grid, {"defense.blocked-nodes": 12})


def test_only_node_that_never_connected_is_warned_of(run_deployment, grid):
    overrides = {"defense.blocked-nodes": "12,99", "rounds": 1}
    run_deployment(grid, overrides)
    grid.online.remove(12)
    run = run_deployment(grid, overrides | {"rounds": 2}, resume=True)
    assert [line for line in describe_run(run) if "Warning" in line] == [
        "Warning: the trusted or blocked node 99 never connected. Check its id."
    ]


@pytest.mark.parametrize("key", ["defense.trusted-nodes", "defense.blocked-nodes"])
def test_mistyped_id_fails_before_training(run_deployment, grid, key):
    grid.configs[NODE] = grid.configs[11]
    grid.online.add(NODE)
    with pytest.raises(FedwardError, match=f"Did you mean {NODE}"):
        run_deployment(grid, {key: str(NODE // 10)})
    assert not grid.message_counts


@pytest.fixture
def interrupt_handler():
    """A background job inherits an ignored SIGINT. Flower's ServerApp installs a handler too."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("interrupt_handler")
@pytest.mark.parametrize("message_type", ["train", "evaluate"])
def test_stop_discards_round_in_progress(run_deployment, grid, monkeypatch, tmp_path, message_type):
    error = FlowerError(ApiErrorCode.RUNTIME_AUTHENTICATION_FAILED, "Authentication failed.")

    def reject_request():
        raise error

    def pull_until_stop(message_ids, pull_messages=grid.pull_messages):
        try:
            return pull_messages(message_ids)
        except FlowerError:
            patch.setattr(grid, "get_node_ids", reject_request)
            raise

    grid.reply_overrides[14, 2, message_type] = lambda _: error
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(grid, "pull_messages", pull_until_stop)
        run_deployment(grid, {"rounds": 2})
    assert len(RunDirectory(tmp_path / "run").read_rounds()) == 1
    grid.reply_overrides.clear()
    run = run_deployment(grid, {"rounds": 2}, resume=True)
    assert [row["excluded"] for row in run.read_clients(2)] == ["False"] * 8
