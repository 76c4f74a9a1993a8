"""The examples of docs/extending.md run as written, in a sweep and from the command line."""

import re
import shlex
from pathlib import Path

import pytest
import tomli_w

from fed_app import api
from fed_app.config.settings import parse_assignments

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
SOURCES = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)
COMMANDS = [shlex.split(line) for line in re.findall(r"^fedward run .*", PAGE, re.M)]
SHORT_RUN = {
    "rounds": 1,
    "participation": 0.25,
    "train.epochs": 1,
    "adversarial.steps": 1,
    "adversarial.test-samples": 20,
    "defense.name": "fedavg",
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("custom")
    (path / "custom.py").write_text("\n\n".join(SOURCES), encoding="utf-8")
    return path


def test_documented_components_run_in_sweep_and_change_the_result(working_directory, run_fedward):
    cases = [{"name": "built-in"}]
    for command in COMMANDS:
        settings = parse_assignments(command[4::2])
        cases.append({"name": next(iter(settings)), **settings})
    tables = {"base": "demo", **SHORT_RUN, "adversarial.rate": 0.4, "case": cases}
    (working_directory / "grid.toml").write_text(tomli_w.dumps(tables), encoding="utf-8")
    arguments = ["sweep", "grid.toml", "--out", "sweep", "--workers=1"]
    process = run_fedward(*arguments, cwd=working_directory)
    assert process.returncode == 0, process.stdout + process.stderr
    results = api.load_sweep(working_directory / "sweep")
    assert list(results["status"]) == ["finished"] * 7
    assert results["loss"].is_unique


def test_unknown_option_is_refused_before_a_directory_is_created(working_directory, run_fedward):
    arguments = [*COMMANDS[0][1:5], "--set", "defense.options=size = 2", "--out", "refused"]
    process = run_fedward(*arguments, cwd=working_directory)
    assert process.returncode == 1
    assert "size" in process.stderr
    assert not (working_directory / "refused").exists()
