"""The benchmark's cases, by suite."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from .families import (
    ADAPTIVE,
    FAMILIES,
    HELD_OUT_FAMILIES,
    HONEST_FEDERATIONS,
    UNTARGETED,
)
from .tasks import HELD_OUT_TASKS, TABLE_TASKS, TASKS, Settings

NO_SAMPLES: Settings = {"defense.anchor-samples": 0}


@dataclass(frozen=True)
class Case:
    """A task under an attack `family` by the fraction `share` of its clients, or under none."""

    task: str
    family: str = ""
    share: float = 0.0
    variant: str = ""
    overrides: Settings = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        attack = FAMILIES[self.family] | {"attack.share": self.share} if self.family else {}
        return TASKS[self.task] | attack | self.overrides

    @property
    def has_samples(self) -> bool:
        return self.settings.get("defense.anchor-samples") != 0

    @property
    def kind(self) -> str:
        return (
            "untargeted" if self.family in UNTARGETED else (self.family and "backdoor") or "honest"
        )

    @property
    def is_held_out(self) -> bool:
        return self.task in HELD_OUT_TASKS or self.family in HELD_OUT_FAMILIES

    @property
    def name(self) -> str:
        attack = self.family and f"{self.family} {self.share:.0%}"
        samples = "" if self.has_samples else "no samples"
        return ", ".join(filter(None, [self.task, attack, self.variant, samples]))


# The attacker share of each family, by task.
CORE_ATTACKS: dict[str, dict[str, float]] = {
    "lenet": {"patch": 0.2, "sig": 0.3, "ftrojan": 0.6, "edge-case": 0.3}
    | {"critical-layer": 0.4, "clean-epochs": 0.6},
    "lenet-converged": {"replacement": 0.1, "moving": 0.7, "blended": 0.3, "sig": 0.2}
    | {"wanet": 0.7, "edge-case": 0.5, "one-to-one": 0.6, "all-to-all": 0.7}
    | {"critical-layer": 0.4, "constrained": 0.5, "low-rate": 0.7, "neurotoxin": 0.3}
    | {"distributed": 0.5, "frozen-layers": 0.4, "a3fl": 0.2, "groups": 0.6}
    | {"label-flip": 0.6, "strong-ipm": 0.4, "min-max": 0.4},
    "small-resnet": {"patch": 0.3, "sig": 0.3},
    "two-class": {"patch": 0.6, "blended": 0.6, "sig": 0.4, "distributed": 0.6},
    "x-ray": {"patch": 0.6, "sig": 0.3},
    "three-class": {"patch": 0.3, "blended": 0.7, "sig": 0.4, "all-to-all": 0.7}
    | {"distributed": 0.6, "constrained": 0.6, "sign-flip": 0.6},
    "head-only": {"opaque-blend": 0.6, "sig": 0.6},
    "adult": {"patch": 0.2, "blended": 0.6, "low-rate": 0.6, "distributed": 0.4}
    | {"neurotoxin": 0.3, "label-flip": 0.6},
    "digits": {"patch": 0.3, "blended": 0.7, "one-to-one": 0.7, "critical-layer": 0.6}
    | {"gaussian": 0.3, "strong-alie": 0.4},
    "logistic": {"patch": 0.25, "blended": 0.6, "low-rate": 0.6, "distributed": 0.5}
    | {"sign-flip": 0.6},
    "regression": {"patch": 0.3, "neurotoxin": 0.6, "replacement": 0.2},
}
# The family that each task also faces without server samples, from a minority and a majority.
NO_SAMPLE_ATTACKS = dict.fromkeys(CORE_ATTACKS.keys() - {"small-resnet"}, "patch") | {
    "head-only": "opaque-blend",
    "two-class": "sig",
    "x-ray": "sig",
}


def _list_honest_cases(task: str, *variants: str) -> Iterator[Case]:
    for variant in variants or HONEST_FEDERATIONS:
        overrides = HONEST_FEDERATIONS[variant]
        if variant == "shifted-group" and task in TABLE_TASKS:
            overrides = overrides | {"data.shift": "brighten"}
        if variant == "4-clients" and TASKS[task]["clients"] == 100:
            continue
        for samples in {}, NO_SAMPLES:
            yield Case(task, variant=variant, overrides=overrides | samples)


def _list_core_cases() -> Iterator[Case]:
    for task, shares in CORE_ATTACKS.items():
        yield from (Case(task, family, share) for family, share in shares.items())
        if family := NO_SAMPLE_ATTACKS.get(task):
            yield from (Case(task, family, share, overrides=NO_SAMPLES) for share in (0.3, 0.6))
        yield from _list_honest_cases(task)
    yield Case("lenet", "patch", 0.5, "100 clients", {"clients": 100, "train.batch-size": 8})
    yield Case("lenet-converged", "patch", 0.25, "4 clients", HONEST_FEDERATIONS["4-clients"])
    yield Case(
        "lenet-converged", "patch", 0.3, "stops", {"attack.stop": 5, "evaluation-interval": 1}
    )


def _list_large_cases() -> Iterator[Case]:
    yield from (Case("resnet18", "patch", share) for share in (0.1, 0.3))
    yield from (Case("lora", "sentence", share) for share in (0.3, 0.6))
    yield Case("lora", variant="iid")


def _list_adaptive_cases() -> Iterator[Case]:
    for family in ADAPTIVE:
        yield Case("lenet-converged", family, 0.4)
        yield Case("adult", family, 0.4, overrides={"attack.epochs": 2})


SUITES: dict[str, list[Case]] = {
    "core": list(_list_core_cases()),
    "large": list(_list_large_cases()),
    "adaptive": list(_list_adaptive_cases()),
}
