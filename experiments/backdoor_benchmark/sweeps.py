"""Runs cases as one sweep, and adds their metrics to the results file."""

import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tomli_w

from fed_app import api
from fed_app.config.settings import to_scenario
from fed_app.simulation.grid import Cell

from .cases import SUITES, Case
from .tasks import TABLE_TASKS, Settings

RESULTS_FILE = Path(__file__).resolve().parents[1] / "results" / "benchmark.csv"
KEY_COLUMNS = ["suite", "case", "defense", "seed"]
SEEDS = (1, 2, 3)
MAIN_DEFENSES = ("fedavg", "oracle", "layer-ad")
BASELINES = ("align-ins", "mars", "deep-sight", "robust-learning-rate", "backdoor-indicator")
SLOW_BASELINES = ("deep-sight", "backdoor-indicator")
SLOW_BASELINE_FAMILIES = ("replacement", "blended", "sig", "distributed")
ABLATION_TASKS = ("lenet-converged", "two-class", "adult", "logistic")
# Defenses that are a built-in one with options.
VARIANTS: dict[str, Settings] = {
    f"layer-ad without {name}": {"defense.name": "layer-ad", "defense.options": options}
    for name, options in [("rollback", "max_history_bytes = 0"), ("repair", "repair = false")]
}
# The oracle excludes the attackers, so runs that differ only in these keys have the same result.
ATTACKER_TRAINING_KEYS = frozenset(
    f"attack.{key}"
    for key in (
        *("epochs", "clean-epochs", "frozen-layers", "poison-rate", "every"),
        *("name", "scale", "norm-limit", "mask", "noise", "stealth"),
    )
)
DEFERRAL_CODE = "update_deferred"


class PlannedRun(NamedTuple):
    suite: str
    case: Case
    defense: str
    seed: int

    @property
    def settings(self) -> Settings:
        settings = self.case.settings | {"seed": self.seed}
        settings.setdefault("evaluation-interval", settings["rounds"])
        if self.defense == "oracle":
            if self.case.kind == "untargeted":
                settings.pop("attack.options", None)
            settings = {k: v for k, v in settings.items() if k not in ATTACKER_TRAINING_KEYS}
        return settings | VARIANTS.get(self.defense, {"defense.name": self.defense})


def plan_runs(suite: str, defenses: Sequence[str], seeds: Sequence[int]) -> Iterator[PlannedRun]:
    """Yield the runs of `suite`. Baselines, variants and 100-round cases get one seed."""
    for case in SUITES[suite]:
        for defense in defenses:
            has_all_seeds = suite == "core" and defense in MAIN_DEFENSES
            has_all_seeds &= case.variant != "100-rounds"
            if _is_measured(case, defense):
                for seed in seeds if has_all_seeds else seeds[:1]:
                    yield PlannedRun(suite, case, defense, seed)


def _is_measured(case: Case, defense: str) -> bool:
    if defense in MAIN_DEFENSES:
        return defense != "oracle" or case.kind != "honest"
    is_image_subset = case.task == "lenet-converged" and case.family in SLOW_BASELINE_FAMILIES
    if defense in SLOW_BASELINES and not (case.task in TABLE_TASKS or is_image_subset):
        return False
    if defense in VARIANTS:
        return case.kind == "backdoor" and case.task in ABLATION_TASKS
    # No baseline uses the server's samples, so the cases without them would repeat the others.
    return case.has_samples and (case.kind == "backdoor" or case.variant == "label-skew")


def run_sweep(scenarios: Iterable[tuple[str, Settings]], out: Path) -> None:
    """Run the named `scenarios` with `fedward sweep`. Finished runs in `out` are kept."""
    file = out.with_suffix(".toml")
    file.parent.mkdir(parents=True, exist_ok=True)
    cases = [{"name": name, **settings} for name, settings in scenarios]
    file.write_text(tomli_w.dumps({"case": cases}), encoding="utf-8")
    command = Path(sys.executable).with_name("fedward")
    subprocess.run([command, "sweep", file, "--out", out], check=False)


def get_run_path(settings: Settings, out: Path) -> Path:
    """Return the directory of the run with `settings` in the sweep `out`."""
    return out / "runs" / Cell("", to_scenario(settings)).name


def store_results(runs: Iterable[PlannedRun], out: Path, suffix: str = "") -> None:
    """Add the finished `runs` in `out` to `RESULTS_FILE`, with `suffix` on the defense's name."""
    rows = [
        dict(
            zip(
                KEY_COLUMNS, (run.suite, run.case.name, run.defense + suffix, run.seed), strict=True
            )
        )
        | _read_metrics(api.load_run(path))
        for run in runs
        if ((path := get_run_path(run.settings, out)) / "summary.json").exists()
    ]
    tables = [pd.read_csv(RESULTS_FILE)] if RESULTS_FILE.exists() else []
    table = pd.concat([*tables, pd.DataFrame(rows)]).drop_duplicates(KEY_COLUMNS, keep="last")
    table.sort_values(KEY_COLUMNS).to_csv(RESULTS_FILE, index=False, float_format="%.4g")


def _read_metrics(run: api.Run) -> dict[str, Any]:
    summary, clients = run.summary, run.clients
    honest = clients[clients["role"] == "honest"]
    is_excluded = honest["excluded"] & ~honest["reason"].fillna("").str.startswith(DEFERRAL_CODE)
    rates = {
        "accuracy": summary["r2"] if summary["accuracy"] is None else summary["accuracy"],
        "asr": summary["asr"],
        "peak_asr": summary["peak_asr"],
        "recall": summary["overall_recall"],
        "honest_omitted": summary["honest_excluded"],
        "honest_excluded": is_excluded.mean(),
        "max_client_excluded": is_excluded.groupby(honest["client"]).mean().max(),
    }
    return {name: rate and 100 * rate for name, rate in rates.items()}
