"""Properties of every strategy: Flower's interface, saved state and memory use."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from flwr.app import ArrayRecord, Error

from fed_app.strategies import Updates


def test_import_loads_no_large_dependency():
    code = "import sys, fed_app.strategies, fed_app.strategies.message; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"torch", "ray", "pandas", "sklearn", "scipy", "numba", "networkx"}


def test_strategy_subclasses_flower_and_rejects_unknown_options(flower_api, strategy_name):
    assert isinstance(flower_api.create_strategy(strategy_name), flower_api.flower.Strategy)
    if strategy_name != "Guarded":
        assert (
            flower_api.create_strategy(strategy_name, fraction_evaluate=0.25).fraction_evaluate
            == 0.25
        )
    with pytest.raises(TypeError):
        flower_api.create_strategy(strategy_name, fraction_evalute=0.25)


def test_restored_strategy_resumes_bit_for_bit(
    flower_api, strategy_name, model_serializer, tmp_path
):
    def run_partial_round(strategy, round):
        model, replies = flower_api.create_federation(12, seed=round)
        del replies[round], replies[round + 5]
        return model_serializer(flower_api.run_round(strategy, model, replies, round).model), repr(
            strategy.verdict.clients
        )

    original, restored = (
        flower_api.create_strategy(strategy_name),
        flower_api.create_strategy(strategy_name),
    )
    run_partial_round(original, 1)
    run_partial_round(original, 2)
    np.savez(tmp_path / "state.npz", **original.state_dict())
    with np.load(tmp_path / "state.npz") as state:
        restored.load_state_dict(state)
    for round in 3, 4:
        assert run_partial_round(restored, round) == run_partial_round(original, round)


def test_load_state_dict_rejects_other_strategy(flower_api):
    for other in "Mean", "LayerAD":
        with pytest.raises(ValueError, match="FoolsGold cannot load this state"):
            flower_api.create_strategy("FoolsGold").load_state_dict(
                flower_api.create_strategy(other).state_dict()
            )


@pytest.mark.parametrize("strategy", ["FoolsGold", "LayerAD"])
def test_state_size_is_bounded_under_client_churn(flower_api, strategy):
    options = {"max_history_bytes": 10_000} if strategy == "LayerAD" else {}
    strategy, sizes = flower_api.create_strategy(strategy, max_clients=15, **options), []
    for round in range(1, 9):
        model, replies = flower_api.create_federation(seed=round)
        flower_api.run_round(
            strategy, model, {100 * round + c: r for c, r in replies.items()}, round
        )
        state = strategy.state_dict()
        assert state.get("rollback.totals", np.zeros(0)).nbytes <= 10_000
        sizes.append(sum(array.nbytes for array in state.values()))
    assert sizes[-1] == sizes[3]


@pytest.mark.parametrize("strategy", ["LayerAD", "MstAD", "DensityAD", "Median", "Bulyan"])
def test_defense_peak_memory_is_below_stacked_updates(classic_api, strategy):
    models = np.random.default_rng(0).random((20, 400_000), dtype="f")
    updates = Updates.of(
        {str(i): [row] for i, row in enumerate(models)}, [np.zeros_like(models[0])]
    )
    classic_api.run_round(
        classic_api.create_strategy(strategy), *classic_api.create_federation()
    )  # Triggers the lazy imports.
    # test_rollback.py tests the history's own memory bound.
    options = {"max_history_bytes": 0} if strategy == "LayerAD" else {}
    defense = classic_api.create_strategy(strategy, **options).defense
    tracemalloc.start()
    defense(updates)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.3 * models.nbytes


def test_failure_keeps_model_without_accept_failures(classic_api, model_serializer):
    model, replies = classic_api.create_federation()
    strategy = classic_api.create_strategy("Mean", accept_failures=False)
    assert model_serializer(
        classic_api.run_round(strategy, model, replies, failures=[OSError()]).model
    ) == model_serializer(model)
    assert "accept_failures" in strategy.verdict.clients[0].reason


def test_aggregate_fit_before_configure_fit_raises(classic_api):
    with pytest.raises(RuntimeError, match="configure_fit"):
        classic_api.create_strategy("Mean").aggregate_fit(1, [], [])


@pytest.mark.parametrize("strategy", ["Mean", "Guarded"])
def test_aggregate_train_rejects_malformed_messages_and_matches_names(
    message_api, strategy, model_serializer
):
    model, replies = message_api.create_federation()
    expected = message_api.run_round(
        message_api.create_strategy(strategy), model, dict(list(replies.items())[5:])
    ).model
    contents = {node: message_api.create_content(reply) for node, reply in replies.items()}
    contents[1] = Error(1, "out of memory")
    del contents[2]["arrays"], contents[3]["metrics"]["num-examples"]
    contents[4]["more"] = ArrayRecord()
    contents[5]["metrics"]["num-examples"] = [1, 2]
    reversed_arrays = ArrayRecord(dict(list(contents[6]["arrays"].items())[::-1]))
    contents[6] = {"model": reversed_arrays, "report": contents[6]["metrics"]}
    strategy = message_api.create_strategy(strategy)
    message_api.configure_round(strategy, model, 10)
    reply_messages = [
        message_api.create_message(node, content) for node, content in contents.items()
    ]
    arrays, metrics = strategy.aggregate_train(1, [*reply_messages, reply_messages[1]])
    assert metrics["excluded"] == [2, 3, 4, 5]
    assert model_serializer(arrays.to_numpy_ndarrays()) == model_serializer(expected)
    assert list(reply_messages[5].content) == ["model", "report"]
