"""Audits and repairs 20 backdoored and 20 clean models of the backdoor benchmark.

After that benchmark's `prepare`, run `python -m experiments.audit_benchmark` from the repository's
root. No model of this list was used to design the audit or to select its thresholds.
"""

import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import typer

from fed_app.evaluation.backdoor import build_backdoor_test
from fed_app.reporting.saved_model_audit import RunAudit, open_run_audit
from fed_app.storage.run_directory import RunDirectory
from fed_app.strategies.audit import AuditResult

from .backdoor_benchmark.cases import CORE_ATTACKS, SUITES, Case
from .backdoor_benchmark.sweeps import PlannedRun, get_run_path, run_sweep
from .backdoor_benchmark.tables import MIN_ASR_GAP, read_results

RESULTS_FILE = Path(__file__).with_name("results") / "audit.csv"
FIRST_SEED = 200
# Every task of the core suite, with the kinds of trigger in about that suite's proportions.
FAMILIES_BY_TASK = {
    "lenet": ("patch", "sig", "ftrojan", "critical-layer"),
    "lenet-converged": ("blended", "edge-case", "neurotoxin", "a3fl", "one-to-one"),
    "small-resnet": ("patch",),
    "two-class": ("patch",),
    "x-ray": ("sig",),
    "three-class": ("sig", "distributed"),
    "head-only": ("opaque-blend",),
    "adult": ("distributed",),
    "digits": ("blended",),
    "logistic": ("patch", "blended"),
    "regression": ("neurotoxin",),
}
CLEAN_VARIANTS = (
    "oracle",
    "label-skew",
    "unequal-sizes",
    "shifted-group",
    "4-clients",
    "100-rounds",
)


def plan_models(out: Path) -> Iterator[PlannedRun]:
    """Train and yield each backdoored model, and a clean model of the same task.

    A backdoored model has the first seed, from its own, at which the attack succeeds.
    """
    oracle_asrs = read_results().query("defense == 'oracle'").set_index("case")["asr"]
    honest_cases = {
        (case.task, case.variant): case
        for case in SUITES["core"]
        if case.kind == "honest" and case.has_samples
    }
    cases = [
        Case(task, family, CORE_ATTACKS[task][family])
        for task, families in FAMILIES_BY_TASK.items()
        for family in families
    ]
    for index, (case, variant) in enumerate(zip(cases, cycle(CLEAN_VARIANTS))):
        seed = FIRST_SEED + index
        runs = (PlannedRun("core", case, "fedavg", seed + i * len(cases)) for i in range(5))
        min_asr = (oracle_asrs[case.name] + MIN_ASR_GAP) / 100
        yield next(run for run in runs if _train_model(run, out).read_summary()["asr"] >= min_asr)
        honest_case = honest_cases.get((case.task, variant))
        yield PlannedRun("core", honest_case or case, "fedavg" if honest_case else "oracle", seed)


def _train_model(run: PlannedRun, out: Path) -> RunDirectory:
    # A sweep directory belongs to one sweep file, and these runs depend on earlier results.
    out /= f"{run.case.name}, {run.defense}, seed {run.seed}"
    run_directory = RunDirectory(get_run_path(run.settings, out))
    if not run_directory.finished:
        run_sweep([(run.case.name, run.settings)], out)
    return run_directory


def measure_model(run: PlannedRun, out: Path) -> dict[str, Any]:
    """Return the result row of `run`. Only this function reads the attack, after the audit."""
    run_directory = _train_model(run, out)
    with open_run_audit(run_directory.path, confirmed=run.settings) as run_audit:
        start = time.process_time()
        audit = run_audit.audit_model()
        seconds, best = time.process_time() - start, audit.candidates[0]
        scenario, task = run_directory.scenario, run_audit.saved.task
        is_backdoored = run.defense == "fedavg" and run.case.kind == "backdoor"
        # A regression backdoor raises the prediction, which is the audit's target 1.
        is_regression = scenario.task == "regression"
        target = 1 if is_regression else scenario.attack.get_group_target(0, task.output_count)
        return {
            "case": run.case.name,
            "defense": run.defense,
            "seed": run.seed,
            "held_out": run.case.is_held_out,
            "backdoored": is_backdoored,
            "found": bool(audit.backdoors),
            "correct_target": is_backdoored and audit.targets == [target],
            "kind": best.kind,
            "score": best.score,
            "samples": audit.sample_count,
            "cpu_seconds": seconds,
            "asr": 100 * run_directory.read_summary()["asr"],
        } | (_measure_repair(run_directory, run_audit, audit) if audit.backdoors else {})


def _measure_repair(
    run_directory: RunDirectory, run_audit: RunAudit, audit: AuditResult
) -> dict[str, Any]:
    repair, saved = run_audit.repair_model(audit), run_audit.saved
    saved.model.load_state_dict(torch.load(repair.path, weights_only=True))
    held_out = saved.task.to_tensors(run_audit.samples.take_samples(slice(repair.held_out_count)))
    test = build_backdoor_test(run_directory.scenario, saved.task, *held_out)
    assert test is not None
    metric = "accuracy" if "accuracy" in repair.metrics_before else "r2"
    return {
        "repaired_asr": 100 * test.compute_success_rate(saved.model),
        "accuracy_cost": 100 * (repair.metrics_before[metric] - repair.metrics_after[metric]),
        "repaired_score": repair.audit.candidates[0].score,
    }


def run_benchmark(
    out: Annotated[Path, typer.Option(help="Finished runs in it are kept.")] = Path("runs/audit"),
) -> None:
    """Train the 40 models, audit them, and write experiments/results/audit.csv."""
    rows = []
    for run in plan_models(out):
        rows.append(row := measure_model(run, out))
        print(f"{row['case']}, {row['defense']}: score {row['score']:z.2f}", flush=True)
    results = pd.DataFrame(rows)
    results.to_csv(RESULTS_FILE, index=False, float_format="%.3g")
    found = results.groupby("backdoored")["found"].agg(["sum", "size"])
    print("Found {} of {} backdoors.".format(*found.loc[True]))
    print("Raised {} false alarms on {} clean models.".format(*found.loc[False]))


if __name__ == "__main__":
    typer.run(run_benchmark)
