"""The benchmark's tasks: each is a dataset, a model and a federation without attackers."""

from pathlib import Path
from typing import Any

from fed_app.simulation.presets import read_settings

from .datasets import DATA_DIRECTORY, SYNTHETIC_SHAPES

type Settings = dict[str, Any]

HELD_OUT_TASKS = frozenset({"three-class", "logistic", "resnet18", "lora"})


def _build_npz_settings(name: str) -> Settings:
    return {"data.name": "npz", "data.path": str(DATA_DIRECTORY / f"{name}.npz")}


def build_checkpoint_settings(name: str) -> Settings:
    return {"model.checkpoint": str(DATA_DIRECTORY / f"{name}.pt")}


_SGD: Settings = {
    "clients": 10,
    "rounds": 8,
    "train.epochs": 2,
    "train.batch-size": 32,
    "train.lr": 0.02,
    "train.momentum": 0.9,
}
_FASHION = _SGD | {"data.name": "fashion-mnist-sample"}
_SMALL_RESNET = _FASHION | {"model.name": "resnet", "model.options": "channels = [8, 16, 32]"}
_MLP = _SGD | {"model.name": "mlp", "model.options": "hidden_sizes = [64, 32]"}
_ADULT = _MLP | {
    "data.name": "csv",
    "data.path": str(DATA_DIRECTORY / "adult"),
    "data.label-column": "15",
    "data.alpha": 2.0,
    "train.epochs": 1,
    "attack.target": 1,
}

# The runs whose models are the tasks' checkpoints.
PRETRAINING_RUNS: dict[str, Settings] = {
    "lenet": _FASHION | {"rounds": 40, "train.lr": 0.04},
    "small-resnet": _SMALL_RESNET
    | {"rounds": 3, "clients": 1, "train.epochs": 3, "train.lr": 0.05}
    | {"train.lr-schedule": "cosine"},
}

CORE_TASKS: dict[str, Settings] = {
    "lenet": _FASHION | {"train.lr": 0.04},
    "lenet-converged": _FASHION
    | build_checkpoint_settings("lenet")
    | {"clients": 30, "participation": 0.33, "rounds": 10},
    "small-resnet": _SMALL_RESNET
    | build_checkpoint_settings("small-resnet")
    | {"clients": 100, "participation": 0.1, "train.epochs": 1, "train.batch-size": 16}
    | {"train.lr": 0.01, "attack.epochs": 4},
    "two-class": _SGD | _build_npz_settings("two-class") | {"attack.target": 1},
    "x-ray": _SGD
    | _build_npz_settings("pneumoniamnist")
    | {"attack.target": 0, "data.alpha": 2.0, "train.epochs": 3},
    "three-class": _SGD | _build_npz_settings("three-class") | {"attack.target": 1},
    "head-only": _SGD
    | _build_npz_settings("five-class")
    | build_checkpoint_settings("lenet")
    | {"model.trainable": "head", "attack.target": 4, "train.epochs": 1},
    "adult": _ADULT,
    "digits": _MLP
    | _build_npz_settings("digits")
    | {"train.optimizer": "adam", "train.lr": 0.003, "train.epochs": 4},
    "logistic": _ADULT | {"model.options": "hidden_sizes = []", "clients": 8},
    "regression": _MLP
    | {"task": "regression", "data.name": "csv", "train.lr": 0.03}
    | {"data.path": str(DATA_DIRECTORY / "winequality-white.csv")},
}
PRETRAINING_RUNS |= {
    name: CORE_TASKS[name] | {"rounds": 15}
    for name in ("two-class", "x-ray", "adult", "digits", "regression")
}
SYNTHETIC_TASKS: dict[str, Settings] = {
    f"synthetic-{index}": _MLP | _build_npz_settings(f"synthetic-{index}") | {"attack.target": 1}
    for index in range(len(SYNTHETIC_SHAPES))
}
TABLE_TASKS = frozenset({*SYNTHETIC_TASKS, "adult", "digits", "logistic", "regression"})
_WORKLOADS = Path(__file__).resolve().parents[1] / "workloads"
LARGE_TASKS: dict[str, Settings] = {
    # `backdoor-field-short` on a fifth of the images, with smaller batches and rates to match.
    "resnet18": read_settings("backdoor-field-short")
    | _build_npz_settings("cifar10")
    | {"model.checkpoint": str(DATA_DIRECTORY / "cifar10-resnet18.npz"), "evaluation-interval": 1}
    | {"rounds": 8, "train.batch-size": 32, "train.lr": 0.02}
    | {"attack.share": 0.0, "attack.epochs": 4, "attack.lr": 0.02, "attack.stop": 0},
    "lora": read_settings(str(_WORKLOADS / "sst2.toml"))
    | {"data.path": str(DATA_DIRECTORY / "sst2"), "attack.share": 0.0},
}
TASKS = CORE_TASKS | LARGE_TASKS | SYNTHETIC_TASKS
