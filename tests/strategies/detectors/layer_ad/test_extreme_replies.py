"""Replies that pass validation never make LayerAD raise, warn or return a non-finite value."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor

from fed_app.strategies import LayerAD, Probe, Updates, sklearn_probe
from fed_app.strategies.layout import Layout

INPUTS = np.random.default_rng(0).normal(size=(20, 6)).astype("f")
LABELS = np.arange(20) % 3
LORA_SHAPES = {"q.lora_A.weight": (2, 6), "q.lora_B.weight": (5, 2), "score.weight": (3, 5)}


def load_chain(model):
    product = np.linalg.multi_dot([array.astype("f") for array in model[::-1]])
    return lambda batch: (batch @ product.T, lambda gradient: gradient @ product)


def compute_chain_inputs(model, batch):
    inputs = {0: batch}
    for index, array in enumerate(model[:-1]):
        inputs[index + 1] = inputs[index] @ array.T
    return inputs


CHAIN_PROBE = Probe(INPUTS, LABELS, load_chain, compute_layer_inputs=compute_chain_inputs)
# By name, the shapes of a model's arrays, and its probe.
MODELS = {
    "0-d": ([(), ()], None),
    "1-d": ([(7,), (1,)], None),
    "convolution": ([(4, 2, 3, 3), (4,), (3, 4), (3,)], None),
    "lora": (LORA_SHAPES.values(), None),
    "lora with probe": (LORA_SHAPES.values(), CHAIN_PROBE),
    "deep": ([(6, 6)] * 4 + [(3, 6)], CHAIN_PROBE),
    "one sample": ([(4, 6), (3, 4)], replace(CHAIN_PROBE, inputs=INPUTS[:1], labels=LABELS[:1])),
    "logistic": ([(1, 6), (1,)], sklearn_probe(LogisticRegression(), INPUTS, LABELS % 2)),
    "linear": ([(6,), ()], sklearn_probe(LinearRegression(), INPUTS, INPUTS[:, 0])),
    "mlp": ([(6, 5), (5, 3), (5,), (3,)], sklearn_probe(MLPClassifier(), INPUTS, LABELS)),
    "three targets": (
        [(6, 5), (5, 3), (5,), (3,)],
        sklearn_probe(MLPRegressor(), INPUTS, INPUTS[:, :3] * [1, 1e6, 0]),
    ),
}
REPLY_KINDS = ["normal", "unchanged", "zero", "identical", "tiny", "huge"]


def create_array(kind, array, rng):
    noise, limit = rng.normal(size=array.shape), min(float(np.finfo(array.dtype).max), 1e13)
    values = {
        "normal": array + 0.1 * noise,
        "unchanged": array,
        "zero": 0 * noise,
        "identical": np.ones(array.shape),
        "tiny": 1e-25 * noise,
        "huge": limit * np.sign(noise),
    }
    return np.asarray(np.clip(values[kind], -limit, limit), array.dtype)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("model_name", MODELS)
@settings(max_examples=5)
@given(seed=st.integers(0, 10_000))
def test_extreme_replies_give_finite_results(model_name, seed):
    rng, (shapes, probe) = np.random.default_rng(seed), MODELS[model_name]
    dtype = rng.choice(["float16", "float32", "float64"])
    model = [np.asarray(rng.normal(size=shape), dtype) for shape in shapes]
    names = list(LORA_SHAPES) if "lora" in model_name else None
    roles, defense = Layout(model, names).roles, LayerAD(probe=probe, seed=seed).defense
    for round in 1, 2, 3:
        kinds = rng.choice(rng.choice(REPLY_KINDS, 3), rng.choice([1, 2, 3, 5, 7]))
        replies = {
            str(client): [create_array(kind, array, rng) for array in model]
            for client, kind in enumerate(kinds)
        }
        updates = Updates.of(replies, model, weights=rng.choice([1, 300], len(kinds)), round=round)
        verdict = defense(replace(updates, layout=Layout(model, names, roles)))
        model = verdict.model
        assert all(np.isfinite(array).all() and array.dtype == dtype for array in model)
        assert verdict.correlation is None or np.isfinite([c.score for c in verdict.clients]).all()
        state = defense.state_dict().values()
        assert all(np.isfinite(array).all() for array in state if array.dtype.kind == "f")
