"""Imports every module of `fed_app.strategies`, and aggregates one round with each strategy."""

import importlib
import importlib.util
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flwr.common import FitRes, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvg

from fed_app import strategies

assert Path(strategies.__file__).is_relative_to(Path(__file__).parent)
assert not any(map(importlib.util.find_spec, ["pandas", "ray", "torch"]))
for module in pkgutil.walk_packages(strategies.__path__, "fed_app.strategies."):
    importlib.import_module(module.name)

SHAPES = [(12, 20), (12,), (5, 12)]
generator = np.random.default_rng(0)


def sample_arrays(mean):
    return [generator.normal(mean, 0.01, shape).astype("f") for shape in SHAPES]


def build_reply(client, mean):
    parameters = ndarrays_to_parameters(sample_arrays(mean))
    return SimpleNamespace(cid=str(client)), FitRes(None, parameters, 10, {})


instances = [
    strategies.Guarded(FedAvg()),
    strategies.FLTrust(anchor_fn=lambda *_: sample_arrays(0.1)),
    *(
        getattr(strategies, name)()
        for name in strategies.__all__
        if getattr(strategies, name) in strategies.DefendedFedAvg.__subclasses__()
        and name not in ("BackdoorIndicator", "FLTrust", "Sfat")
    ),
]
assert {"Flame", "LayerAD", "Median"} <= {type(strategy).__name__ for strategy in instances}
replies = [build_reply(client, 0.1 if client else np.nan) for client in range(12)]
client_manager = SimpleNamespace(num_available=lambda: 0, sample=lambda **_: replies)
for strategy in instances:
    strategy.configure_fit(1, ndarrays_to_parameters(sample_arrays(0)), client_manager)
    parameters, metrics = strategy.aggregate_fit(1, replies, [])
    assert "0" in metrics["excluded"].split(","), strategy
    assert all(np.isfinite(array).all() for array in parameters_to_ndarrays(parameters)), strategy
