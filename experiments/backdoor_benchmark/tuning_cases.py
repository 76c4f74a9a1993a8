"""Random variations of the tasks and attack families that are not held out.

The runs are short, since the number of distinct cases matters most for the fit.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .cases import Case
from .families import FAMILIES, HELD_OUT_FAMILIES, IMAGE_FAMILIES
from .tasks import (
    PRETRAINING_RUNS,
    SYNTHETIC_TASKS,
    TABLE_TASKS,
    TASKS,
    Settings,
    build_checkpoint_settings,
)

CASE_COUNT = 2400
FIRST_SEED = 1000  # Above every seed of the published results.
TASK_WEIGHTS = {
    **{"lenet": 2.0, "lenet-converged": 2.0, "small-resnet": 0.25, "head-only": 0.6},
    **{"two-class": 1.0, "x-ray": 0.7, "adult": 1.2, "digits": 1.5, "regression": 1.0},
    **dict.fromkeys(SYNTHETIC_TASKS, 0.5),
}
FAMILY_WEIGHTS = {name: 1.0 for name in FAMILIES if name not in HELD_OUT_FAMILIES} | {
    **{"patch": 5.0, "blended": 2.0, "sig": 2.0, "all-to-all": 3.0, "edge-case": 3.0},
    **{"low-rate": 2.0, "label-flip": 3.0, "sign-flip": 2.0, "alie": 0.3, "ipm": 0.3},
}
# An omitted honest group looks more unusual in each round, as the model drifts from its data.
# Without such runs, the rule would read that as confirmation.
KIND_WEIGHTS = {"attack": 0.68, "honest": 0.2, "omitted-honest": 0.12}


class _Sampler:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def choose_value(self, *values: Any) -> Any:
        return values[self.rng.integers(len(values))]

    def choose_key(self, weights: Mapping[str, float]) -> str:
        odds = np.array(list(weights.values()))
        return list(weights)[self.rng.choice(len(odds), p=odds / odds.sum())]

    def draw_event(self, probability: float) -> bool:
        return self.rng.random() < probability


def draw_tuning_case(index: int) -> Case:
    """Return tuning case `index`, a recorded run under the oracle or under FedAvg."""
    sampler = _Sampler(index)
    task, kind = sampler.choose_key(TASK_WEIGHTS), sampler.choose_key(KIND_WEIGHTS)
    settings = TASKS[task] | {"seed": FIRST_SEED + index, "record-rounds": True}
    settings["defense.name"] = sampler.choose_key({"oracle": 0.65, "fedavg": 0.35})
    settings |= _draw_federation(sampler, task, skew_probability=0.25 if kind == "attack" else 0.55)
    settings |= _draw_training(sampler, task, settings)
    settings["evaluation-interval"] = settings["rounds"]
    if kind == "omitted-honest":
        share = sampler.choose_value(0.2, 0.3, 0.5, 0.7)
        settings |= {"attack.share": share, "attack.poison-rate": 0.0, "attack.epochs": 0}
        settings["defense.name"] = "oracle"
        settings.setdefault("data.shift", "brighten" if task in TABLE_TASKS else "rotate")
        settings["data.shift-share"] = sampler.choose_value(0.0, 0.0, 1 - share)
    if kind != "attack":
        return Case(task, overrides=settings)
    skipped = IMAGE_FAMILIES if task in TABLE_TASKS else frozenset()
    skipped |= {"all-to-all"} if task == "regression" else frozenset()
    family = sampler.choose_key({k: v for k, v in FAMILY_WEIGHTS.items() if k not in skipped})
    settings["attack.poison-rate"] = sampler.choose_value(0.2, 0.3, 0.5, 0.5)
    settings["attack.start"] = sampler.choose_value(1, 1, 1, 2)
    if task != "regression":
        has_ten_classes = task in ("lenet", "lenet-converged", "small-resnet", "digits")
        settings["attack.target"] = int(sampler.rng.integers(10 if has_ten_classes else 2))
    share = sampler.choose_value(0.1, 0.2, 0.3, 0.3, 0.4, 0.6, 0.7)
    return Case(task, family, share, overrides=settings | FAMILIES[family])


def _draw_federation(sampler: _Sampler, task: str, skew_probability: float) -> Settings:
    """Draw the clients and their shards. Most cases differ from their task in one respect."""
    choose, is_cheap = sampler.choose_value, task in TABLE_TASKS
    settings: Settings = {"rounds": choose(4, 4, 6, 10) if is_cheap else choose(3, 3, 4)}
    if task != "small-resnet":
        count = choose(2, 3, 4, 4, 6, 8, 10, 10, 10, 10, 12, 20)
        clients = max(count, choose(10, 20, 30)) if task.startswith("lenet") else count
        clients *= 2 if sampler.draw_event(0.15) else 1
        settings |= {"clients": clients, "participation": count / clients}
    if sampler.draw_event(skew_probability):
        settings["data.alpha"] = choose(0.05, 0.1, 0.2, 0.3, 100.0)
    if sampler.draw_event(0.2):
        settings["data.size-ratio"] = choose(10.0, 100.0)
    if sampler.draw_event(0.8 * skew_probability):
        shift = "brighten" if task in TABLE_TASKS else choose("rotate", "rotate", "brighten")
        settings |= {"data.shift": shift, "data.shift-share": 0.3}
    if sampler.draw_event(0.2):
        settings["defense.anchor-samples"] = 64
    return settings


def _draw_training(sampler: _Sampler, task: str, base: Settings) -> Settings:
    choose = sampler.choose_value
    settings: Settings = {"train.lr": base["train.lr"] * choose(0.1, 0.3, 1, 1, 1, 1, 1)}
    if task != "small-resnet" and sampler.draw_event(0.2):
        settings |= choose(
            {"train.optimizer": "adam", "train.lr": 0.002},
            {"train.optimizer": "sgd", "train.lr": 0.1, "train.momentum": 0.0},
            {"train.optimizer": "sgd", "train.lr": 0.02, "train.weight-decay": 0.001},
        )
    if task in TABLE_TASKS and sampler.draw_event(0.4):
        settings["train.epochs"] = choose(1, 2, 5)
    if task in SYNTHETIC_TASKS:
        settings["model.options"] = f"hidden_sizes = {choose([16], [64], [64, 32])}"
    elif task in PRETRAINING_RUNS and task != "lenet" and sampler.draw_event(0.3):
        settings |= build_checkpoint_settings(task)
    if task != "regression" and sampler.draw_event(0.04):
        settings |= {"adversarial.rate": 0.25, "adversarial.steps": 1, "adversarial.step": 0.1}
        settings["adversarial.test-every"] = base["rounds"]
    return settings
