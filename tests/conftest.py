import json
import os
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

from fed_app.simulation.socket_transport import wrap_command
from fed_app.simulation.superlink import TELEMETRY_OFF_ENVIRONMENT
from fed_app.storage.run_directory import CLIENTS_FILE, MODEL_FILE, SCENARIO_FILE, RunDirectory

# Flower reads these environment variables on import. `build_private_environment` sets Ray's other
# variables.
os.environ.update(TELEMETRY_OFF_ENVIRONMENT, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The files that use these fixtures run on one xdist worker, which creates `reference_run` once and
# keeps the longest simulations from competing with the fleet's round timeout.
SERIAL_FIXTURES = {"fleet", "reference_run"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Schedule the serial group first, then each directory on the next idle xdist worker."""
    serial_paths = {item.path for item in items if SERIAL_FIXTURES & set(item.fixturenames)}
    items.sort(key=lambda item: item.path not in serial_paths)
    for item in items:
        directory = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(
            pytest.mark.xdist_group("serial" if item.path in serial_paths else directory)
        )


@pytest.fixture(scope="session")
def short_settings():
    """Overrides that shorten the demo and keep every source of randomness."""
    return {
        "seed": 1,
        "rounds": 5,
        "clients": 10,
        "participation": 0.8,
        "train.epochs": 1,
        "attack.share": 0.3,
        "attack.trigger": "moving",
    }


@pytest.fixture(scope="session")
def reference_run(short_settings, tmp_path_factory):
    """An uninterrupted run of `short_settings` on one Ray worker, used as the expected result."""
    from fed_app import api

    return api.run("demo", short_settings, out=tmp_path_factory.mktemp("reference"), workers=1)


@pytest.fixture(scope="session")
def read_results():
    """A function that returns a finished run's summary, rounds and files, without timings."""

    def drop_timings(row):
        return {key: value for key, value in row.items() if not key.endswith("seconds")}

    def read_run(path):
        run_directory = RunDirectory(path)
        files = {
            name: (path / name).read_bytes() for name in (SCENARIO_FILE, CLIENTS_FILE, MODEL_FILE)
        }
        rounds = list(map(drop_timings, run_directory.read_rounds()))
        return drop_timings(run_directory.read_summary()), rounds, files

    return read_run


@pytest.fixture(scope="session")
def command_path():
    return str(Path(sysconfig.get_path("scripts"), "fedward"))


@pytest.fixture(scope="session")
def run_fedward(command_path):
    """A function that runs the installed command and returns the completed process."""

    def run_command(*arguments, cwd=None):
        command = [command_path, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)

    return run_command


@pytest.fixture(scope="session")
def run_flower_app():
    """A function that runs a Flower app on `superlink`, asserts success and returns the log."""

    def run_app(superlink, app, federation, run_config=None):
        log_path = superlink.home / "run.log"
        log_path.unlink(missing_ok=True)
        superlink.stream_run(app, federation, log_path, run_config=run_config)
        log = log_path.read_text(encoding="utf-8", errors="replace")
        # `flwr run` exits with 0 when the app raises, so the status comes from `flwr ls`.
        command, environment = wrap_command(
            ["flwr", "ls", "--format", "json"], superlink.environment
        )
        runs = json.loads(subprocess.check_output(command, env=environment))["runs"]
        assert runs, log
        assert max(runs, key=lambda run: run["pending-at"])["status"] == "finished:completed", log
        return log

    return run_app


@pytest.fixture(scope="session")
def run_in_process():
    """Runs the rounds of a run directory with the real clients, without starting Flower."""
    from fed_app.clients.hosting import SimulatedNode, build_batch_instruction, split_batch_reply
    from fed_app.server.rounds import run_rounds
    from fed_app.server.simulation import SimulatedFederation

    class DirectFederation(SimulatedFederation):
        def _send_batches(self, instructions):
            def compute_replies(batch):
                instruction = build_batch_instruction(instructions[batch[0]], batch)
                return None, split_batch_reply(SimulatedNode().fit(instruction))

            def collect_replies():
                return list(map(compute_replies, self._build_batches(instructions, 1))), {}

            return SimpleNamespace(collect_replies=collect_replies)

    grid = SimpleNamespace(run=SimpleNamespace(run_id=0))
    return lambda directory: run_rounds(directory, DirectFederation(grid, directory.scenario))


@pytest.fixture
def defense_settings(defense):
    """The settings for the parameter `defense`, with a short indicator training."""
    options = "sample_count = 100\nepochs = 10" if defense == "backdoor-indicator" else ""
    return {"defense.name": defense, "defense.options": options}


@pytest.fixture
def run_workload(run_in_process, tmp_path):
    """Runs two attack rounds, asserts valid replies in each, and returns the summary."""
    from fed_app.config.settings import to_scenario

    base_settings = {"rounds": 2, "clients": 7, "data.partition": "iid", "train.epochs": 1}
    base_settings |= {"attack.share": 0.3, "defense.anchor-samples": 16}

    def run_two_rounds(settings):
        scenario = to_scenario(base_settings | settings)
        run_in_process(directory := RunDirectory.claim_for_scenario(scenario, tmp_path / "run"))
        summary = directory.read_summary()
        assert (summary["round"], summary["stalled_rounds"]) == (2, [])
        assert summary["loss"] > 0
        return summary

    return run_two_rounds


@pytest.fixture(scope="session")
def tiny_settings(tmp_path_factory):
    """Settings that train in milliseconds, with HTML, formulas and mathtext as class names."""
    path = tmp_path_factory.mktemp("data") / "rows.npz"
    labels = np.arange(360) % 3
    rows = np.random.default_rng(0).normal(size=(360, 24)) + 2 * np.eye(3)[labels].repeat(8, axis=1)
    np.savez(path, x=rows, y=labels, classes=["<script>alert(1)</script>", "=1+1", r"$\frac{$"])
    return {
        "rounds": 3,
        "clients": 8,
        "data.name": "npz",
        "data.path": str(path),
        "model.name": "mlp",
        "train.epochs": 2,
        "train.batch-size": 16,
        "attack.share": 0.4,
        "defense.anchor-samples": 30,
    }
