"""`fedward explain`, `fedward name`, and the report's sections about flagged clients."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from fed_app.cli import app
from fed_app.config.settings import to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.reporting.client_history import read_histories
from fed_app.reporting.report import write_report
from fed_app.reporting.report.findings import build_findings_sections
from fed_app.reporting.report.flagged import build_flagged_sections
from fed_app.reporting.report.graph import build_graph_chart
from fed_app.storage.checkpoints import Checkpoint, commit_round
from fed_app.storage.decision_log import OFFLINE, RoundDecisions, TriggerRecord, read_decisions
from fed_app.storage.locking import lock_directory
from fed_app.storage.run_directory import RunDirectory

STORAGE_TESTS = Path(__file__).parents[1] / "storage"
# With this much training, the attackers are detected from round 1.
MONITOR = {"data.partition": "iid", "train.lr": 0.2, "train.epochs": 4, "defense.mode": "monitor"}
NAME = "=1+1 <script>[red]$x"


@pytest.fixture(scope="module")
def monitored_path(tiny_settings, run_in_process, tmp_path_factory):
    scenario = to_scenario(tiny_settings | MONITOR)
    run_directory = RunDirectory.claim_for_scenario(scenario, tmp_path_factory.mktemp("run"))
    run_in_process(run_directory)
    return run_directory.path


@pytest.fixture
def run(monitored_path, tmp_path):
    return RunDirectory(monitored_path.copy(tmp_path / "run"))


@pytest.fixture
def attackers(run):
    return [row["client"] for row in run.read_clients(1) if row["role"] == "attacker"]


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_explain_shows_recorded_history(run, attackers):
    output = invoke("explain", run.path, "--client", attackers[0])
    *_, last = read_decisions(run, 3)
    evidence = last.clients[attackers[0]]
    assert "Status: Kept only by monitor mode." in output
    assert f"would accept it again within {evidence.rounds_to_return} rounds" in output
    assert re.search(r"Decisions: .*would exclude in (\d-)?3", output)
    assert set(list(evidence.peers)[:2]) == set(attackers[1:])
    assert f"Correlates with: {next(iter(evidence.peers))}: " in output
    for code, value in zip(last.signal_codes, evidence.signals, strict=True):
        assert re.search(rf"^ *{code} .* {re.escape(f'{value:+.1f}')} *$", output, re.M)


def test_explain_omits_monitor_mode_after_change_to_enforce(run, attackers):
    run.write_scenario(to_scenario(to_settings(run.scenario) | {"defense.mode": "enforce"}))
    assert "Status: Accepted again within" in invoke("explain", run.path, "--client", attackers[0])


@pytest.mark.parametrize(
    ("client", "expected"),
    [
        ("8253693135824856829", "Did you mean '8253693135824856892'?"),
        ("north clinic", "Did you mean 'North clinic'?"),
        ("99", "'7', '8253693135824856892' ('North clinic')."),
    ],
)
def test_unknown_client_error_names_known_ids(run, client, expected):
    (run.path / "names.csv").write_text("client,name\n8253693135824856892,North clinic\n")
    with pytest.raises(FedwardError, match=re.escape(expected)):
        invoke("explain", run.path, "--client", client)


def test_name_stays_text(run, attackers):
    invoke("name", run.path, "--client", attackers[0], NAME)
    assert f"Client {attackers[0]} ({NAME})" in invoke("explain", run.path, "--client", NAME)
    with (run.path / "names.csv").open() as file:
        assert list(csv.reader(file))[1] == [attackers[0], f"'{NAME}"]
    html = write_report(run.path).read_text()
    assert "<script>" not in html
    assert f"History of client {attackers[0]} (=1+1 &lt;script&gt;[red]$x)" in html
    assert "only monitored, and would have excluded 3/3 attackers" in html
    assert all(f"History of client {client}" in html for client in attackers)
    assert invoke("name", run.path, "--client", NAME, "") == f"Client {attackers[0]}\n"


def test_control_characters_in_edited_names_are_escaped(run):
    (run.path / "names.csv").write_text("client,name\n0,a\x1b[2Jb\n")
    assert r"Client 0 (a\x1b[2Jb)" in invoke("explain", run.path, "--client", "0")


@pytest.mark.parametrize(
    ("client", "name", "message"),
    [
        ("1", "taken", "already has the name"),
        ("1", "17", "is not a number"),
        ("1", "a\x1bb", "printable"),
        ("8", "new", "no client with the id or name '8'"),
    ],
)
def test_name_rejects_invalid_input(run, client, name, message):
    invoke("name", run.path, "--client", "0", "taken")
    with pytest.raises(FedwardError, match=message):
        invoke("name", run.path, "--client", client, name)


def test_commands_read_run_in_progress(run, attackers, tmp_path):
    (run.path / "summary.json").unlink()
    partial_rows = {
        "decisions.jsonl": '{"round":4,"no',
        "clients.csv": "4,0,ho",
        "rounds.csv": "4,",
    }
    for name, text in partial_rows.items():
        with (run.path / name).open("a") as file:
            file.write(text)
    with lock_directory(run.path):
        assert "after round 3" in invoke("explain", run.path, "--client", attackers[0])
        html = write_report(run.path).read_text()
        output = invoke("rollback", run.path, "--round", 3, "--out", tmp_path / "new")
    assert all(text in html for text in ["Flagged clients", "Correlation graph", "monitor mode"])
    assert f"fedward run --resume --out {tmp_path / 'new'}" in output
    assert all((run.path / name).read_text().endswith(text) for name, text in partial_rows.items())


@pytest.mark.parametrize("name", ["format-1/finished", "format-2/finished", "format-2/unfinished"])
def test_explain_opens_earlier_formats(name):
    output = invoke("explain", STORAGE_TESTS / name, "--client", "1")
    assert "Decisions: " in output
    assert ("Correlates with: not recorded" in output) == name.startswith("format-1")


def test_absent_node_is_not_flagged(tmp_path):
    run = RunDirectory(tmp_path)
    row = {"round": 1, "client": "5", "excluded": True, "weight": 0.0, "reason": OFFLINE}
    commit_round(run, Checkpoint(1, {}, {}, {}), {"round": 1}, [row])
    assert read_histories(run, ["5"], 1)["5"][0].decision == "absent"
    assert not list(build_flagged_sections(run, list(run.read_clients(1)), {}))


def test_graph_marks_clients_that_monitor_mode_kept(run):
    rows = [row for row in run.read_clients(3) if row["round"] == "3"]
    (legend,) = build_graph_chart(np.eye(len(rows)), rows).figure.legends
    assert any(text.get_text().endswith("would exclude") for text in legend.get_texts())


def build_sections(shape, indices, feature_names=()):
    trigger = TriggerRecord(target=1, shape=shape, indices=indices, values=(1.0, 0.0))
    rounds = [RoundDecisions(round=n, triggers=[trigger], note="backdoor_found") for n in (2, 3)]
    return build_findings_sections(rounds, ["benign", "malware"], feature_names)


def test_table_trigger_names_its_columns():
    triggers, notes = build_sections((3,), (0, 2), ["age", "dose", "weight"])
    assert triggers.rows == [
        ("Class 1 (malware)", "2-3", "age", "1"),
        ("Class 1 (malware)", "2-3", "weight", "0"),
    ]
    assert notes.rows == [("2-3", "backdoor_found")]


@pytest.mark.parametrize(("channel_count", "expected"), [(1, [1, 1, 1]), (3, [1, 0.5, 0.5])])
def test_image_trigger_shows_its_pixels(channel_count, expected):
    chart, _ = build_sections((channel_count, 4, 4), (1, 6))
    axes = chart.figure.axes[0]
    assert axes.get_frame_on()
    assert all(spine.get_visible() for spine in axes.spines.values())
    image = axes.images[0].get_array()
    assert image[0, 1].tolist() == expected
    assert (image != image[3, 3]).any(axis=2).sum() == 2
