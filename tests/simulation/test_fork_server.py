import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from fed_app.simulation.socket_transport import FORK_SERVER

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has fork servers.")

SCRIPT = """
import json, os, sys
preloaded = "flwr" in sys.modules
print(json.dumps([os.getpid(), sys.argv[1:], os.environ["VALUE"], os.getcwd(), preloaded]))
sys.stdout.flush()
sys.exit(int(input()))
"""


def start_script(home, *options, value="", cwd=None):
    environment = os.environ | {"FLWR_HOME": str(home), "PYTHONPATH": str(home), "VALUE": value}
    return subprocess.Popen(
        [sys.executable, "-P", FORK_SERVER, *options, str(home / "script.py"), "an argument"],
        env=environment,
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def home():
    # A socket's path is limited to about 100 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory, "script.py").write_text(SCRIPT)
        for name in "flwr", "torch", "numba":
            Path(directory, f"{name}.py").touch()
        yield Path(directory)


@pytest.fixture
def server(home):
    with start_script(home, "--serve") as process:
        process.stdout.readline()
        yield
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()


@pytest.mark.parametrize("has_server", [True, False])
def test_client_passes_its_state_and_returns_exit_code(home, tmp_path, request, has_server):
    if has_server:
        request.getfixturevalue("server")
    with start_script(home, value="é", cwd=tmp_path) as client:
        output, _ = client.communicate("7\n")
    assert json.loads(output)[1:] == [["an argument"], "é", str(tmp_path), has_server]
    assert client.returncode == 7


def test_fork_is_killed_with_its_client(home, server):
    with start_script(home) as client:
        fork = psutil.Process(json.loads(client.stdout.readline())[0])
        client.kill()
        assert psutil.wait_procs([fork], timeout=30) == ([fork], [])


def test_client_reports_signal_that_killed_its_fork(home, server):
    with start_script(home) as client:
        psutil.Process(json.loads(client.stdout.readline())[0]).kill()
        assert client.wait(30) == 128 + 9
