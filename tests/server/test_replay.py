"""`record-rounds`, and the replay of the recorded rounds."""

import numpy as np
import pytest
from typer.testing import CliRunner

from fed_app.cli import app
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.reporting.replay_summary import describe_replay
from fed_app.server.replay import replay_rounds
from fed_app.simulation.runner import prepare_run
from fed_app.storage import checkpoints
from fed_app.storage.recorded_rounds import read_recorded_rounds
from fed_app.storage.run_directory import RunDirectory


@pytest.fixture(scope="module")
def run_scenario(tiny_settings, run_in_process, tmp_path_factory):
    """A function that runs LayerAD against sign flipping, and returns the `RunDirectory`."""
    settings = tiny_settings | {"record-rounds": True, "defense.name": "layer-ad"}
    settings |= {"attack.name": "sign-flip", "attack.scale": 3.0, "attack.share": 0.25}

    def run_with_overrides(overrides):
        scenario = to_scenario(settings | overrides)
        directory = RunDirectory.claim_for_scenario(scenario, tmp_path_factory.mktemp("recorded"))
        run_in_process(directory)
        return directory

    return run_with_overrides


@pytest.fixture(scope="module")
def recorded_run(run_scenario):
    return run_scenario({})


def list_recorded_values(run_directory):
    return [
        [recorded.round, recorded.global_arrays, list(map(vars, recorded.replies))]
        for recorded in read_recorded_rounds(run_directory)
    ]


def test_replay_rounds_reproduces_layer_ad_verdicts(recorded_run):
    rows = list(recorded_run.read_clients(3))
    replayed = list(replay_rounds(recorded_run, recorded_run.scenario))
    records = [record for _, verdict in replayed for record in verdict.clients]
    assert {record.excluded for record in records} == {False, True}
    assert [(record.client, str(record.excluded), record.reason) for record in records] == [
        (row["client"], row["excluded"], row["reason"]) for row in rows
    ]
    expected_weights = [float(row["weight"]) for row in rows]
    assert [record.weight for record in records] == pytest.approx(expected_weights, abs=1e-4)
    roles = [reply.role for recorded, _ in replayed for reply in recorded.replies]
    assert roles == [row["role"] for row in rows]


def test_replay_command_scores_another_defense(recorded_run):
    arguments = ["replay", str(recorded_run.path), "--set", "defense.name=oracle"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).output.splitlines() == [
        *(f"Round {n}: excluded 2 of 2 attackers and 0 of 6 honest clients" for n in (1, 2, 3)),
        "oracle: recall 100.0%, false positive rate 0.0%",
    ]


def test_record_rounds_does_not_change_results(recorded_run, run_scenario, read_results):
    unrecorded_run = run_scenario({"record-rounds": False})
    assert read_results(unrecorded_run.path)[1] == read_results(recorded_run.path)[1]
    assert not (unrecorded_run.path / "replies").exists()
    with pytest.raises(FedwardError, match="record-rounds=true"):
        describe_replay(unrecorded_run.path, {})


def test_resume_records_same_rounds_as_uninterrupted_run(recorded_run, run_in_process, tmp_path):
    commit_round = checkpoints.commit_round

    def interrupt_round_2(run_directory, checkpoint, *rows):
        if checkpoint.round == 2:
            raise InterruptedError
        commit_round(run_directory, checkpoint, *rows)

    directory = RunDirectory.claim_for_scenario(recorded_run.scenario, tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(checkpoints, "commit_round", interrupt_round_2)
        run_in_process(directory)
    assert (tmp_path / "replies/round-2.npz").exists()
    assert [recorded.round for recorded in read_recorded_rounds(directory)] == [1]
    run_in_process(prepare_run(None, {}, tmp_path, resume=True))
    np.testing.assert_equal(list_recorded_values(directory), list_recorded_values(recorded_run))


@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:1000]),
        lambda path: np.savez(path, other=0),
        lambda path: np.savez(path, header=np.array([{}], dtype=object)),
    ],
    ids=["missing", "empty", "truncated", "no header", "pickled header"],
)
def test_describe_replay_names_damaged_file(recorded_run, tmp_path, damage_file):
    path = recorded_run.path.copy(tmp_path / "run")
    damage_file(path / "replies/round-1.npz")
    with pytest.raises(FedwardError, match=r"Cannot read the recorded round .*round-1\.npz"):
        describe_replay(path, {})


@pytest.mark.parametrize(("key", "value"), [("seed", 5), ("attack.share", 0.5), ("train.lr", 1.0)])
def test_describe_replay_rejects_key_outside_defense(recorded_run, key, value):
    with pytest.raises(FedwardError, match=f"cannot change {key}"):
        describe_replay(recorded_run.path, {key: value})


def test_deployment_rejects_record_rounds(run_deployment, grid):
    with pytest.raises(FedwardError, match="record-rounds needs a simulation"):
        run_deployment(grid, {"record-rounds": True})
    assert not grid.message_counts
