"""BackdoorIndicator with a linear model whose inputs are normalized by running statistics."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr import app, common

from fed_app.strategies import Probe

NAMES = ["weight", "running_mean"]
MODEL = [np.zeros((3, 16), "f"), np.zeros(16, "f")]


def load_model(arrays):
    return lambda batch: (batch - arrays[1]) @ arrays[0].T


def fit_least_squares(arrays, task):
    mean = task.inputs.mean(axis=0)
    targets = np.eye(3)[task.labels] - 1 / 3 if task.labels.ndim == 1 else task.labels
    return [np.linalg.lstsq(task.inputs - mean, targets)[0].T, mean]


def create_indicator(flower_api, labels=(0, 1), task="classification", **options):
    probe = Probe(np.array([[5.0] * 16, [6.0] * 16]), np.array(labels), load_model, task=task)
    options = {"probe": probe, "train_fn": fit_least_squares, "sample_count": 12} | options
    return flower_api.create_strategy("BackdoorIndicator", **options)


def get_broadcast(flower_api, strategy, model=MODEL, server_round=1):
    if hasattr(flower_api, "configure_round"):
        flower_api.configure_round(flower_api.flower.FedAvg(), model, 2)  # Sets the task identity.
        record = app.ArrayRecord(dict(zip(NAMES, map(app.Array, model), strict=True)))
        grid = SimpleNamespace(get_node_ids=lambda: [1, 2])
        *_, message = strategy.configure_train(server_round, record, app.ConfigRecord(), grid)
        return message.content["arrays"].to_numpy_ndarrays()
    strategy.layer_names = NAMES
    manager = SimpleNamespace(num_available=lambda: 0, sample=lambda **_: [1, 2])
    instructions = strategy.configure_fit(
        server_round, common.ndarrays_to_parameters(model), manager
    )
    return common.parameters_to_ndarrays(instructions[-1][1].parameters)


def test_indicator_excludes_client_that_preserves_task(flower_api, reply_class):
    strategy = create_indicator(flower_api, seed=0)
    weight, mean = get_broadcast(flower_api, strategy)
    assert weight.any()
    assert not mean.any()
    replies = {1: [weight, mean], 2: [-weight, mean], 3: [-3 * weight, mean]}
    replies = {client: reply_class(arrays) for client, arrays in replies.items()}
    result = flower_api.run_round(strategy, MODEL, replies, names=NAMES)
    reason = "indicator_preserved (target_class=0, accuracy=1, threshold=0.95)"
    assert strategy.verdict.exclusions == {reason: ["1"]}
    np.testing.assert_allclose(result.model[0], -2 * weight, atol=1e-5)


def test_indicator_uses_two_targets_for_regression(classic_api, reply_class):
    model = [np.zeros((1, 16), "f"), MODEL[1]]
    strategy = create_indicator(classic_api, (-2.0, 2.0), "regression", seed=0)
    weight, mean = get_broadcast(classic_api, strategy, model)
    replies = {1: reply_class([-weight, mean]), 2: reply_class([weight, mean])}
    classic_api.run_round(strategy, model, replies, names=NAMES)
    assert [record.score for record in strategy.verdict.clients] == [0, 1]


def test_indicator_adds_deltas_to_broadcast_model(flower_api, reply_class):
    strategy = create_indicator(flower_api, seed=0, reply_format="deltas")
    weight, mean = get_broadcast(flower_api, strategy)
    result = flower_api.run_round(
        strategy, MODEL, {1: reply_class([-2 * weight, mean])}, names=NAMES
    )
    np.testing.assert_allclose(result.model[0], -weight, atol=1e-5)


def test_indicator_state_restores_secret_task(flower_api, model_serializer):
    original, restored, other = (create_indicator(flower_api) for _ in range(3))
    restored.load_state_dict(original.state_dict())
    first, second, third = (
        model_serializer(get_broadcast(flower_api, strategy))
        for strategy in (original, restored, other)
    )
    assert first == second != third


@pytest.mark.parametrize(
    "options", [{"start_round": 2}, {"train_fn": lambda arrays, _: [a + np.nan for a in arrays]}]
)
def test_round_without_indicator_sends_global_model(classic_api, reply_class, options):
    strategy = create_indicator(classic_api, **options)
    assert not get_broadcast(classic_api, strategy)[0].any()
    assert not classic_api.run_round(strategy, MODEL, {1: reply_class(MODEL)}).excluded
    assert "no indicator task" in strategy.verdict.note


@pytest.mark.parametrize("is_learned", [False, True])
def test_indicator_excludes_every_client_only_if_task_is_learned(
    classic_api, reply_class, is_learned
):
    train_fn = fit_least_squares if is_learned else lambda arrays, _: arrays
    strategy = create_indicator(classic_api, train_fn=train_fn, seed=0)
    replies = {1: reply_class(get_broadcast(classic_api, strategy))}
    result = classic_api.run_round(strategy, MODEL, replies, names=NAMES)
    assert (strategy.verdict.clients[0].score, bool(result.excluded)) == (1, is_learned)


def test_indicator_trains_on_given_inputs(classic_api):
    inputs, tasks = np.eye(16)[:9], []
    strategy = create_indicator(
        classic_api, inputs=inputs, train_fn=lambda arrays, task: tasks.append(task) or arrays
    )
    get_broadcast(classic_api, strategy)
    assert sorted(tasks[0].inputs.tolist()) == sorted(inputs.tolist())
    assert np.bincount(tasks[0].labels).tolist() == [3, 3, 3]


def test_guarded_rejects_detector_that_changes_global_model(flower_api):
    detector = create_indicator(flower_api).defense.detector
    with pytest.raises(TypeError, match="use DefendedFedAvg"):
        get_broadcast(flower_api, flower_api.fedward.Guarded(flower_api.flower.FedAvg(), detector))
