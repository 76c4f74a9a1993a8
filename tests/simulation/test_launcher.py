"""The launcher's error handling, with a fake SuperLink."""

import json
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import pytest

from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.simulation import launcher
from fed_app.simulation.runner import complete_run
from fed_app.storage.run_directory import SUMMARY_FILE, RunDirectory
from fed_app.storage.status import ErrorKind

WORKER_DIED = "The worker of simulated clients 0, 1 failed: the actor died."


@pytest.fixture
def run_directories(tmp_path):
    return [
        RunDirectory.claim_for_scenario(to_scenario({"seed": n}), tmp_path / str(n))
        for n in range(3)
    ]


@pytest.fixture
def fake_flower(monkeypatch, tmp_path):
    """Mock Flower with one callback per launch, called with the queued run directories."""

    def install_callbacks(*callbacks):
        remaining = iter(callbacks)

        def stream_log(app, federation, log, should_continue):
            log.write_text("the log's last line")
            next(remaining)(list(map(Path, json.loads(app.with_name("queue.json").read_text()))))

        def start_fake_superlink(_):
            return nullcontext(
                SimpleNamespace(
                    home=Path(mkdtemp(dir=tmp_path)), environment={}, stream_run=stream_log
                )
            )

        monkeypatch.setattr(launcher, "start_private_superlink", start_fake_superlink)

    return install_callbacks


def finish_runs(queue):
    for path in queue:
        (path / SUMMARY_FILE).write_text("{}")


def fail_runs(kind, message, queue):
    for path in queue:
        RunDirectory(path).write_error(kind, message)


def test_launch_runs_restarts_flower_after_worker_loss(fake_flower, run_directories, tmp_path):
    fake_flower(partial(fail_runs, ErrorKind.WORKER_LOST, WORKER_DIED), finish_runs)
    launcher.launch_runs(run_directories, tmp_path / "log")
    assert [(run.finished, run.error) for run in run_directories] == [
        (False, WORKER_DIED),
        (True, ""),
        (True, ""),
    ]


def test_complete_run_raises_run_error_and_allows_retry(fake_flower, run_directories):
    fake_flower(partial(fail_runs, ErrorKind.RUN_ERROR, "No such data."), finish_runs)
    with pytest.raises(FedwardError, match="No such data"):
        complete_run(run_directories[0])
    launcher.launch_runs(run_directories[:1], run_directories[0].path / "log")
    assert run_directories[0].finished and not run_directories[0].error


def test_launch_runs_reports_log_tail_on_early_exit(fake_flower, run_directories, tmp_path):
    fake_flower(lambda queue: None)
    with pytest.raises(FedwardError, match=r"(?s)stopped before the end.*the log's last line"):
        launcher.launch_runs(run_directories, tmp_path / "log")


def test_complete_run_reports_full_disk(fake_flower, run_directories, monkeypatch):
    fake_flower(lambda queue: None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(FedwardError, match=r"disk .* is full"):
        complete_run(run_directories[0])


def test_complete_run_reports_missing_ray(fake_flower, run_directories, monkeypatch):
    fake_flower()
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(FedwardError, match=r"needs Ray.*Python 3\.14"):
        complete_run(run_directories[0])


@pytest.mark.parametrize(("workers", "expected_count"), [(1, 1), (3, 3), (40, 32)])
def test_federation_config_has_one_node_per_busy_worker(monkeypatch, workers, expected_count):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(launcher, "MAX_BUSY_WORKERS", 32)
    scenarios = [to_scenario({"clients": count, "device": "cpu"}) for count in (5, 10_000)]
    assert launcher._build_federation_config(scenarios, workers)["num-supernodes"] == expected_count


@pytest.mark.parametrize(("participation", "expected_count"), [(0.001, 10), (1.0, 128)])
def test_federation_config_bounds_nodes_on_ray_cluster(monkeypatch, participation, expected_count):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    monkeypatch.setattr(launcher, "MAX_BUSY_WORKERS", 32)
    scenario = to_scenario({"clients": 10_000, "participation": participation})
    assert launcher._build_federation_config([scenario], None) == {
        "num-supernodes": expected_count,
        "client-resources-num-cpus": 1,
    }
