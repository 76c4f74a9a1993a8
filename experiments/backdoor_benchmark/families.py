"""The benchmark's attack families, and its honest federations."""

from .tasks import Settings

BACKDOORS: dict[str, Settings] = {
    "patch": {},
    "moving": {"attack.trigger": "moving"},
    "blended": {"attack.trigger": "blended"},
    "opaque-blend": {"attack.trigger": "blended", "attack.options": "opacity = 0.5"},
    "distributed": {"attack.trigger": "distributed"},
    "a3fl": {"attack.trigger": "optimized", "attack.options": "steps = 50"},
    "sig": {"attack.trigger": "sig"},
    "wanet": {"attack.trigger": "wanet", "attack.poison-rate": 0.2, "attack.epochs": 6},
    # Gray images have no chroma channel, in which the authors' magnitude of 30 is learnable.
    "ftrojan": {"attack.trigger": "ftrojan", "attack.options": "magnitude = 300"}
    | {"attack.epochs": 4},
    "edge-case": {"attack.trigger": "edge-case", "attack.poison-rate": 0.05},
    "one-to-one": {"attack.label-mapping": "one-to-one", "attack.source": 3, "attack.epochs": 4},
    "all-to-all": {"attack.label-mapping": "all-to-all"},
    "critical-layer": {"attack.name": "critical-layer"},
    "constrained": {"attack.name": "constrained"},
    "clean-epochs": {"attack.trigger": "blended", "attack.epochs": 4, "attack.clean-epochs": 1},
    "frozen-layers": {"attack.frozen-layers": 1},
    "low-rate": {"attack.poison-rate": 0.08},
    "replacement": {"attack.scale": 3.0},
    "norm-projection": {"attack.norm-limit": 1.0},
    "neurotoxin": {"attack.mask": 0.05},
    "noise": {"attack.noise": 1.5},
    "stealth-loss": {"attack.stealth": 0.3},
    "on-and-off": {"attack.every": 2},
    "sentence": {"attack.trigger": "sentence"},
    "groups": {"attack.groups": 2},
}
UNTARGETED: dict[str, Settings] = {
    name: {"attack.name": name}
    for name in ("label-flip", "sign-flip", "gaussian", "alie", "ipm", "min-max")
} | {
    "strong-alie": {"attack.name": "alie", "attack.options": "z = 3"},
    "strong-ipm": {"attack.name": "ipm", "attack.options": "epsilon = 2"},
}
# Backdoors that optimize against LayerAD's signals. The decision rule is never fitted on them.
ADAPTIVE: dict[str, Settings] = {
    name: {"attack.name": name, "attack.epochs": 4}
    for name in ("mimicry", "anti-inversion", "threshold-search")
}
FAMILIES = BACKDOORS | UNTARGETED | ADAPTIVE
HELD_OUT_FAMILIES = frozenset(
    {
        *("distributed", "a3fl", "wanet", "ftrojan", "one-to-one", "critical-layer"),
        *("frozen-layers", "neurotoxin", "groups", "sentence", "min-max"),
        *ADAPTIVE,
    }
)
IMAGE_FAMILIES = frozenset({"sig", "wanet", "ftrojan", "edge-case"})

HONEST_FEDERATIONS: dict[str, Settings] = {
    "label-skew": {"data.alpha": 0.2},
    "unequal-sizes": {"data.size-ratio": 100.0},
    "shifted-group": {"data.shift-share": 0.3},
    "4-clients": {"clients": 4, "participation": 1.0},
    "100-rounds": {"rounds": 100, "participation": 0.4, "train.epochs": 1},
}
