"""Fits LayerAD's decision rule, and cross-validates it."""

import json
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import torch
from torch import nn

from fed_app.strategies.arrays import Floats, Mask
from fed_app.strategies.detectors.layer_ad.decision_rule import RULE_FILE
from fed_app.strategies.detectors.layer_ad.features import IS_STATISTIC, STATISTIC_NAMES
from fed_app.strategies.detectors.layer_ad.signals import SIGNAL_CLASSES, Requirement

from .training_set import TrainingSet, build_feature_mask

UPDATES = Requirement.OUTPUT_LAYER
FORWARD = UPDATES | Requirement.FORWARD_PASS
ALL_SAMPLES = FORWARD | Requirement.ACTIVATIONS | Requirement.INPUT_GRADIENTS
type Configurations = dict[Requirement, float]

# For each set of coefficients: a training row shows the signals of one of these configurations,
# with this probability. The first one is calibrated.
CONFIGURATIONS: dict[str, Configurations] = {
    "without_samples": {UPDATES: 0.65, UPDATES | Requirement.ANCHOR: 0.23, Requirement.NONE: 0.12},
    "with_samples": {
        ALL_SAMPLES: 0.55,
        ALL_SAMPLES | Requirement.ANCHOR: 0.08,
        FORWARD | Requirement.ACTIVATIONS: 0.15,
        FORWARD | Requirement.ACTIVATIONS | Requirement.ANCHOR: 0.06,
        FORWARD | Requirement.INPUT_GRADIENTS: 0.09,
        FORWARD: 0.07,
    },
}
HIDDEN_SIZE, STEP_COUNT, BATCH_SIZE = 96, 5000, 256
LEARNING_RATE, WEIGHT_DECAY, FEATURE_NOISE = 0.01, 0.2, 0.25
FALSE_POSITIVE_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
# Recorded rounds lack feedback: in a real run, one omission makes the next more likely.
FEEDBACK_MARGIN = 2
DRIFT_GRID = (8.0, 5.0, 4.0, 3.0, 2.5, 2.0, 1.5, 1.25, 1.0, 0.75, 0.5, 0.25, 0.0, -0.5, -1.0, -2.0)
FOLD_COUNT = 4
MIN_EFFECT = 0.3


def train_network(
    data: TrainingSet,
    configurations: Configurations,
    rows: Mask,
    omitted_codes: Collection[str] = (),
) -> nn.Module:
    """Minimize the weighted logistic loss on `rows`, without the signals `omitted_codes`."""
    torch.manual_seed(0)
    features = torch.from_numpy(data.features)
    labels = torch.tensor(data.rows["is_attacker"].to_numpy("f"))
    weights = torch.tensor(data.rows["weight"].to_numpy() * rows)
    batches = torch.multinomial(weights, STEP_COUNT * BATCH_SIZE, True).view(STEP_COUNT, -1)
    masks = torch.from_numpy(
        np.array([build_feature_mask(c, omitted_codes) for c in configurations])
    )
    probabilities = torch.tensor(list(configurations.values()))
    noise = FEATURE_NOISE * torch.randn(32 * BATCH_SIZE, len(IS_STATISTIC))
    noise *= torch.from_numpy(IS_STATISTIC)
    hidden, output = nn.Linear(len(IS_STATISTIC), HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, 1)
    network = nn.Sequential(hidden, nn.ReLU(), output, nn.Flatten(0))
    groups = [
        {"params": [hidden.weight, output.weight], "weight_decay": WEIGHT_DECAY},
        {"params": [hidden.bias, output.bias], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEP_COUNT)
    for batch in batches:
        inputs = features[batch] + noise[torch.randint(len(noise), [BATCH_SIZE])]
        inputs *= masks[torch.multinomial(probabilities, BATCH_SIZE, True)]
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(inputs), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def cross_validate(
    data: TrainingSet,
    configurations: Configurations,
    groups: pd.Series,
    omitted_codes: Collection[str] = (),
) -> Floats:
    """Return each row's ratio under a rule that was fitted on other `groups`."""
    folds = pd.factorize(groups)[0] % FOLD_COUNT
    inputs = data.features * build_feature_mask(next(iter(configurations)), omitted_codes)
    ratios = np.zeros(len(folds))
    for fold in range(FOLD_COUNT):
        network = train_network(data, configurations, folds != fold, omitted_codes)
        ratios[folds == fold] = network(torch.from_numpy(inputs[folds == fold])).numpy()
    return ratios


def calibrate_drifts(data: TrainingSet, ratios: Floats, rates: Sequence[float]) -> Floats:
    """Return the drifts at which no task has more than `rates` of its honest updates omitted."""
    weights = ~data.rows["is_attacker"] / data.rows["run_size"]
    weights /= weights.groupby(data.rows["task"]).transform("sum")
    worst_rates = [
        (weights * data.find_omissions(ratios, drift)).groupby(data.rows["task"]).sum().max()
        for drift in DRIFT_GRID
    ]
    return np.interp(rates, np.maximum.accumulate(worst_rates), DRIFT_GRID)


def compute_recall(data: TrainingSet, ratios: Floats, rate: float) -> float:
    """Return the mean share of a run's effective attack updates that are omitted at `rate`."""
    drift = calibrate_drifts(data, ratios, [rate])[0]
    rows = data.rows.assign(is_omitted=data.find_omissions(ratios, drift))
    attacks = rows[rows["is_attacker"] & ~rows["is_idle"] & (rows["effect"] >= MIN_EFFECT)]
    return float(attacks.groupby("run")["is_omitted"].mean().mean())


def fit_coefficients(data: TrainingSet, configurations: Configurations) -> dict[str, object]:
    """Fit the rule on all of `data`, with drifts from cross-validation by run."""
    ratios = cross_validate(data, configurations, data.rows["run"])
    open_loop_rates = [rate / FEEDBACK_MARGIN for rate in FALSE_POSITIVE_RATES]
    weights = train_network(data, configurations, np.ones(len(data.rows), dtype=bool)).state_dict()
    coefficients = {
        "center": data.center,
        "scale": data.scale,
        "hidden_weights": weights["0.weight"],
        "hidden_biases": weights["0.bias"],
        "output_weights": weights["2.weight"][0],
        "output_bias": weights["2.bias"][0],
        "false_positive_rates": FALSE_POSITIVE_RATES,
        "drifts": calibrate_drifts(data, ratios, open_loop_rates),
    }
    return {name: np.round(np.asarray(v, float), 4).tolist() for name, v in coefficients.items()}


def write_rule(data: TrainingSet, command: str) -> None:
    """Write both sets of coefficients to `RULE_FILE`, with the `command` that fitted them."""
    origin = {
        "command": command,
        "run_count": data.rows["run"].nunique(),
        "update_count": len(data.rows),
        "tasks": sorted(data.rows["task"].unique()),
        "families": sorted(filter(None, data.rows["family"].unique())),
    }
    content: dict[str, object] = {"origin": origin, "statistics": STATISTIC_NAMES}
    content |= {name: fit_coefficients(data, value) for name, value in CONFIGURATIONS.items()}
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    RULE_FILE.write_text(text + "\n", encoding="utf-8")


def build_ablation_table(data: TrainingSet, rate: float) -> pd.DataFrame:
    """Return the cross-validated recall in percent, by the signal or the groups left out."""
    runs = data.rows["run"]
    families = data.rows["family"].mask(data.rows["family"] == "", runs.astype(str))
    variants = {
        "All signals": (runs, ()),
        "All signals, unseen tasks": (data.rows["task"], ()),
        "All signals, unseen families": (families, ()),
    }
    for signal in SIGNAL_CLASSES:
        if signal.requirement in ALL_SAMPLES:
            variants[f"Without `{signal.code}`"] = runs, (signal.code,)

    def compute_percent(
        configurations: Configurations, groups: pd.Series, codes: Collection[str]
    ) -> float:
        if any(
            signal.code in codes and signal.requirement not in next(iter(configurations))
            for signal in SIGNAL_CLASSES
        ):
            return np.nan
        return 100 * compute_recall(data, cross_validate(data, configurations, groups, codes), rate)

    return pd.DataFrame(
        {
            column: {name: compute_percent(value, *variant) for name, variant in variants.items()}
            for column, value in CONFIGURATIONS.items()
        }
    )
