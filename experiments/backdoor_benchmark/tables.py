"""Compares the results file with LayerAD's targets, as Markdown tables."""

from collections.abc import Collection, Iterator

import pandas as pd

from .cases import SUITES
from .sweeps import RESULTS_FILE, SEEDS

MIN_ASR_GAP = 30  # A backdoor case counts if FedAvg's ASR is this far above the oracle's.


def read_results(seeds: Collection[int] = SEEDS) -> pd.DataFrame:
    """Return one row per case and defense, with means over seeds and gaps to the references."""
    runs = pd.read_csv(RESULTS_FILE)
    runs = runs[runs["seed"].isin(seeds)]
    for reference in "fedavg", "oracle":
        rows = runs[runs["defense"] == reference].set_index(["case", "seed"])
        for metric in "asr", "accuracy":
            values = runs.join(rows[metric].rename("reference"), on=["case", "seed"])["reference"]
            runs[f"{metric}_over_{reference}"] = runs[metric] - values
    groups = runs.groupby(["suite", "case", "defense"], sort=False)
    results = groups.mean().drop(columns="seed").reset_index()
    cases = {case.name: case for suite in SUITES.values() for case in suite}
    for name in "kind", "family", "share", "has_samples", "is_held_out":
        results[name] = [getattr(cases[case], name) for case in results["case"]]
    gaps = results[results["defense"] == "fedavg"].set_index("case")["asr_over_oracle"]
    return results[(results["kind"] != "backdoor") | (results["case"].map(gaps) >= MIN_ASR_GAP)]


def format_table(table: pd.DataFrame) -> str:
    """Return `table` as Markdown, with its index as the first column."""

    def format_cell(value: object) -> str:
        return f"{value:z.1f}".replace("nan", "") if isinstance(value, float) else str(value)

    header = [table.index.name or "", *table.columns]
    rows = [header, ["---"] * len(header), *table.itertuples()]
    return "\n".join(f"| {' | '.join(map(format_cell, row))} |" for row in rows)


def _count_true(is_met: pd.Series) -> str:
    return f"{is_met.sum()} of {len(is_met)}" if len(is_met) else ""


def build_summary(results: pd.DataFrame) -> pd.DataFrame:
    """Return a row per defense, on the core suite's cases with server samples."""
    rows = {}
    core = results.query("suite == 'core' and has_samples")
    layer_ad = core.query("defense == 'layer-ad'").set_index("case")["asr_over_oracle"]
    for defense, runs in core.groupby("defense"):
        backdoors = runs.query("kind == 'backdoor'")
        honest = runs[runs["case"].str.endswith("label-skew")]
        gaps = backdoors["asr_over_oracle"]
        rows[defense] = {
            "ASR above the oracle": gaps.mean(),
            "Held out": gaps[backdoors["is_held_out"]].mean(),
            "LayerAD, same cases": backdoors["case"].map(layer_ad).mean(),
            "Within 3 points": _count_true(gaps <= 3),
            "Accuracy against the oracle": backdoors["accuracy_over_oracle"].mean(),
            "No attack: omitted": honest["honest_omitted"].mean(),
            "Accuracy against FedAvg": honest["accuracy_over_fedavg"].mean(),
        }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("Defense")
    return table.drop(index="oracle", errors="ignore").sort_values("ASR above the oracle")


def _evaluate_targets(runs: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    """Yield each target's name, and whether each of its cases in `runs` meets it."""
    for has_samples, name in (True, "with samples"), (False, "without samples"):
        honest = runs[(runs["kind"] == "honest") & (runs["has_samples"] == has_samples)]
        yield (
            f"No attack, {name}: under 1% excluded, no client over 10%",
            honest.eval("honest_excluded < 1 and max_client_excluded <= 10"),
        )
        yield f"No attack, {name}: under 1% excluded or deferred", honest["honest_omitted"] < 1
        yield f"No attack, {name}: accuracy within 0.5", honest["accuracy_over_fedavg"] >= -0.5
    backdoors = runs.query("kind == 'backdoor' and has_samples")
    yield "Backdoor: ASR within 3 of the oracle", backdoors["asr_over_oracle"] <= 3
    yield (
        "Backdoor: ASR within 10",
        backdoors.query("family != 'edge-case'")["asr_over_oracle"] <= 10,
    )
    yield "Backdoor: accuracy within 2", backdoors["accuracy_over_oracle"] >= -2
    edge_cases = backdoors.query("family == 'edge-case'")
    yield (
        "Edge-case: half of FedAvg's excess",
        edge_cases.eval("asr_over_oracle <= -asr_over_fedavg"),
    )
    untargeted = runs.query("kind == 'untargeted'")
    yield "Untargeted: accuracy within 2", untargeted["accuracy_over_oracle"] >= -2
    backdoors = runs.query("kind == 'backdoor' and not has_samples")
    yield "No samples: ASR not above FedAvg's", backdoors["asr_over_fedavg"] <= 0
    yield "No samples: accuracy not below FedAvg's", backdoors["accuracy_over_fedavg"] >= 0
    yield "No samples: under 5% of honest updates omitted", backdoors["honest_omitted"] < 5
    yield (
        "No samples: a minority within 10",
        backdoors.query("share < 0.5")["asr_over_oracle"] <= 10,
    )


def build_target_table(results: pd.DataFrame) -> pd.DataFrame:
    """Return how many cases of the core suite meet each of LayerAD's targets."""
    runs = results.query("suite == 'core' and defense == 'layer-ad'")
    rows = {
        name: {
            "Tuning tasks and families": _count_true(is_met[~runs["is_held_out"]]),
            "Held out": _count_true(is_met[runs["is_held_out"]]),
        }
        for name, is_met in _evaluate_targets(runs)
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Target")


def build_loss_table(results: pd.DataFrame) -> pd.DataFrame:
    """Return the core suite's cases with samples or without attackers that LayerAD loses."""
    runs = results.query("suite == 'core' and defense == 'layer-ad'").set_index("case")
    losses = runs.query(
        "(kind == 'backdoor' and has_samples and asr_over_oracle > 3)"
        " or (kind != 'honest' and has_samples and accuracy_over_oracle < -2)"
        " or (kind == 'honest' and (honest_excluded >= 1 or accuracy_over_fedavg < -0.5))"
    )
    is_backdoor = losses["kind"] == "backdoor"
    table = {
        "ASR above the oracle": losses["asr_over_oracle"].where(is_backdoor),
        "Accuracy change": losses["accuracy_over_oracle"].fillna(losses["accuracy_over_fedavg"]),
        "Honest omitted": losses["honest_omitted"],
    }
    return pd.DataFrame(table).rename_axis("Case")


def build_suite_table(results: pd.DataFrame, suite: str) -> pd.DataFrame:
    """Return accuracy / final ASR for each case and defense of `suite`."""
    runs = results[results["suite"] == suite]
    cells = runs["accuracy"].map("{:.1f} / ".format) + runs["asr"].map("{:.1f}".format)
    table = runs.assign(cell=cells).pivot(index="case", columns="defense", values="cell")
    return table.fillna("").rename_axis("Case")
