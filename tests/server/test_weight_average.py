import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.server.weight_average import WeightAverage
from fed_app.simulation.runner import prepare_run
from fed_app.storage.checkpoints import read_checkpoint
from fed_app.storage.history import list_past_rounds
from fed_app.storage.rollback import roll_back_run
from fed_app.storage.run_directory import CLIENTS_FILE, MODEL_FILE, RunDirectory

NAMES = ["weight", "bn.running_mean", "bn.running_var", "bn.num_batches_tracked"]


@given(decay=st.floats(0.01, 0.999), round_count=st.integers(1, 12))
def test_average_weights_rounds_exponentially_and_keeps_latest_counter(decay, round_count):
    values = np.random.default_rng(round_count).random((round_count + 1, 3, 5), dtype="f")
    models = [[*arrays, np.array(7 * index)] for index, arrays in enumerate(values)]
    weight_average, average = WeightAverage(decay, models[0], NAMES), []
    for server_round, arrays in enumerate(models[1:], start=1):
        average = weight_average.add_model(average, arrays, server_round)
    expected = np.average(values[1:], axis=0, weights=decay ** np.arange(round_count)[::-1])
    np.testing.assert_allclose(average[:3], expected, atol=1e-6)
    assert average[3] == 7 * round_count
    assert [array.dtype for array in average] == [array.dtype for array in models[0]]


@pytest.fixture(scope="module")
def start_run(tiny_settings, run_in_process, tmp_path_factory):
    def run_rounds(overrides):
        scenario = to_scenario(tiny_settings | {"defense.name": "mst-ad"} | overrides)
        run = RunDirectory.claim_for_scenario(scenario, tmp_path_factory.mktemp("run"))
        run_in_process(run)
        return run

    return run_rounds


@pytest.fixture(scope="module")
def averaged_run(start_run):
    return start_run({"ema-decay": 0.5})


def test_average_is_saved_and_evaluated_without_changing_training(start_run, averaged_run):
    plain_run = start_run({})
    plain, averaged = (
        [read_checkpoint(path) for path in list_past_rounds(run).values()]
        for run in (plain_run, averaged_run)
    )
    assert not plain[-1].average
    for name, saved in torch.load(averaged_run.path / MODEL_FILE).items():
        history = [checkpoint.model[name] for checkpoint in plain]
        np.testing.assert_array_equal([checkpoint.model[name] for checkpoint in averaged], history)
        np.testing.assert_allclose(saved, np.average(history, axis=0, weights=[1, 2, 4]), atol=1e-6)
    assert len({(run.path / CLIENTS_FILE).read_bytes() for run in (plain_run, averaged_run)}) == 1
    rows = zip(plain_run.read_rounds(), averaged_run.read_rounds(), strict=True)
    assert [first["loss"] == second["loss"] for first, second in rows] == [True, False, False]


def test_average_continues_after_extension(start_run, averaged_run, run_in_process, read_results):
    path = start_run({"ema-decay": 0.5, "rounds": 2}).path
    run_in_process(prepare_run(None, {"rounds": 3}, path, resume=True))
    assert read_results(path) == read_results(averaged_run.path)


@pytest.mark.parametrize("last_round", [0, 2, 3])
def test_average_continues_after_rollback(
    averaged_run, run_in_process, read_results, tmp_path, last_round
):
    roll_back_run(averaged_run, last_round, tmp_path)
    run_in_process(prepare_run(None, {}, tmp_path, resume=True))
    assert read_results(tmp_path) == read_results(averaged_run.path)


def test_resume_rejects_checkpoint_without_average(start_run, run_in_process, tmp_path):
    run = roll_back_run(start_run({"rounds": 2}), 1, tmp_path)
    run.write_scenario(run.scenario.model_copy(update={"ema_decay": 0.5}))
    with pytest.raises(FedwardError, match="has no average"):
        run_in_process(RunDirectory(tmp_path))


def test_nodes_evaluate_average(run_deployment, grid):
    plain, averaged = (
        run_deployment(grid, {"rounds": 2, "ema-decay": decay}, out=str(decay), secret=b"secret")
        for decay in (0.0, 0.5)
    )
    assert averaged.read_summary()["tested_by"] == "nodes"
    rows = zip(plain.read_rounds(), averaged.read_rounds(), strict=True)
    assert [first["loss"] == second["loss"] for first, second in rows] == [True, False]
