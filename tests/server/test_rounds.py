"""The secret seed and the failure conditions of a deployment's round loop."""

import numpy as np
import pytest

from fed_app.errors import FedwardError
from fed_app.server import deployment
from fed_app.server.rounds import run_rounds
from fed_app.server.server_data import create_run_directory
from fed_app.storage import checkpoints
from fed_app.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    "overrides",
    [
        {"defense.name": "flame"},
        {"defense.name": "fltrust", "train.batch-size": 8},
        {"participation": 0.5},
    ],
    ids=str,
)
def test_server_randomness_derives_from_secret(run_deployment, grid, write_data, overrides):
    settings = overrides | {"data.path": write_data(1)}
    first, repeated, other = (
        (
            run_deployment(grid, settings, out=str(index), secret=secret).path / "model.pt"
        ).read_bytes()
        for index, secret in enumerate([b"first", b"first", b"other"])
    )
    assert first == repeated != other


def test_secret_is_unique_and_stored_only_in_checkpoint(
    grid, base_settings, write_data, tmp_path, monkeypatch
):
    monkeypatch.setattr("fed_app.server.exchange.POLLS_PER_SECOND", 1000)
    settings = base_settings | {"defense.name": "layer-ad", "rounds": 1, "data.path": write_data(1)}
    directories = [create_run_directory(settings, tmp_path / name, resume=False) for name in "ab"]
    for directory in directories:
        run_rounds(directory, deployment.DeployedFederation(grid, directory))
    first, second = map(checkpoints.recover_checkpoint, directories)
    assert not np.array_equal(first.defense["detector.seed"], second.defense["detector.seed"])
    names = [
        path.name for path in directories[0].path.rglob("*.*") if first.secret in path.read_bytes()
    ]
    assert names == ["checkpoint.npz"]
    assert {scenario["seed"] for scenario in grid.sent_scenarios} == {0}


def test_run_fails_with_reason_if_all_nodes_diverge(run_deployment, grid, tmp_path):
    def limit_attempts(content):
        if max(grid.message_counts.values()) > 4:
            pytest.fail("The server retries indefinitely.")
        return content

    grid.reply_overrides |= {
        (11, server_round, "train"): limit_attempts for server_round in range(1, 21)
    }
    with pytest.raises(FedwardError, match=r"(?s)model stopped changing.*train\.lr"):
        run_deployment(grid, {"train.lr": 1000.0, "train.batch-size": 8, "rounds": 20})
    assert len(RunDirectory(tmp_path / "run").read_rounds()) == 5


def test_resume_rejects_changed_server_data(run_deployment, grid, write_data, tmp_path):
    path = write_data(1)
    run_deployment(grid, {"data.path": path})
    (tmp_path / "run/summary.json").unlink()
    (tmp_path / "11.npz").copy(path)
    with pytest.raises(FedwardError, match="differs from the data of the run"):
        run_deployment(grid, {"data.path": path}, resume=True)


@pytest.mark.parametrize(("max_examples", "expected_weight"), [(0, 0.87), (72, 0.25)])
def test_max_examples_caps_reported_count(run_deployment, grid, max_examples, expected_weight):
    def inflate_count(content):
        content["fitres.num_examples"]["num_examples"] *= 20
        return content

    grid.reply_overrides[12, 1, "train"] = inflate_count
    directory = run_deployment(grid, {"rounds": 1, "defense.max-examples": max_examples})
    weights = {row["client"]: float(row["weight"]) for row in directory.read_clients(1)}
    assert weights["12"] == pytest.approx(expected_weight, abs=0.02)


def test_server_lr_scales_global_update(run_deployment, grid):
    weights = [
        checkpoints.recover_checkpoint(
            run_deployment(grid, {"rounds": 1, "server-lr": rate}, out=str(rate))
        ).model
        for rate in (0.5, 1.0, 1.5)
    ]
    for name, middle in weights[1].items():
        assert not np.allclose(weights[0][name], middle)
        np.testing.assert_allclose((weights[0][name] + weights[2][name]) / 2, middle, atol=1e-6)


@pytest.mark.parametrize("has_server_data", [False, True])
def test_evaluation_interval_skips_evaluation_and_keeps_model(
    run_deployment, grid, write_data, has_server_data
):
    settings = {"rounds": 3} | ({"data.path": write_data(1)} if has_server_data else {})
    sparse = run_deployment(grid, settings | {"evaluation-interval": 2}, out="sparse")
    assert (11, 1, "evaluate") not in grid.message_counts
    dense = run_deployment(grid, settings, out="dense")
    expected_accuracies = [None, *(row["accuracy"] for row in dense.read_rounds()[1:])]
    assert [row["accuracy"] for row in sparse.read_rounds()] == expected_accuracies
    assert all(row["train_loss"] for row in sparse.read_rounds())
    assert (sparse.path / "model.pt").read_bytes() == (dense.path / "model.pt").read_bytes()


def test_deployment_extension_keeps_secret_and_matches_longer_run(
    run_deployment, grid, read_results
):
    settings = {"defense.name": "flame"}
    run_deployment(grid, settings | {"rounds": 2})
    extended = run_deployment(grid, settings, resume=True, secret=b"unused")
    longer = run_deployment(grid, settings, out="longer")
    assert read_results(extended.path) == read_results(longer.path)


def test_frozen_weights_must_match_on_nodes_and_on_resume(run_deployment, grid, tmp_path):
    first, second = (
        run_deployment(grid, {"rounds": 1, "seed": seed}, out=str(seed)).path / "model.pt"
        for seed in (1, 2)
    )
    settings = {"model.checkpoint": str(first), "model.trainable": "head", "rounds": 1}
    for node, config in grid.configs.items():
        config["model.checkpoint"] = str(second if node == 11 else first)
    directory = run_deployment(grid, settings)
    assert all("checkpoint" not in scenario["model"] for scenario in grid.sent_scenarios)
    (failed,) = (row for row in directory.read_clients(1) if row["excluded"] == "True")
    assert (failed["client"], "frozen parameters differ" in failed["reason"]) == ("11", True)
    second.copy(first)
    with pytest.raises(FedwardError, match="frozen parameters differ"):
        run_deployment(grid, settings | {"rounds": 2}, resume=True)
