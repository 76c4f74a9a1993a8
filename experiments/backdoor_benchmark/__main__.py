"""The backdoor benchmark's commands. Run them from the repository's root."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from fed_app.strategies.detectors.layer_ad.detector import DEFAULT_FALSE_POSITIVE_RATE

from . import sweeps, tables
from .cases import SUITES
from .datasets import DATA_DIRECTORY, write_core_datasets, write_large_datasets
from .tasks import PRETRAINING_RUNS

app = typer.Typer(add_completion=False, no_args_is_help=True, help=__doc__)
Out = Annotated[Path, typer.Option(help="The sweep directory. Finished runs in it are kept.")]


@app.command("prepare")
def prepare_data(
    source_directory: Path, large: bool = False, out: Out = Path("runs/pretraining")
) -> None:
    """Write the datasets from the public files in SOURCE_DIRECTORY, and train the checkpoints."""
    write_core_datasets(source_directory)
    if large:
        write_large_datasets(source_directory)
    runs = {name: s | {"defense.name": "fedavg"} for name, s in PRETRAINING_RUNS.items()}
    sweeps.run_sweep(runs.items(), out)
    for name, settings in runs.items():
        model_path = sweeps.get_run_path(settings, out) / "model.pt"
        shutil.copyfile(model_path, DATA_DIRECTORY / f"{name}.pt")


@app.command("run")
def run_suite(
    suite: Annotated[str, typer.Argument(help=f"One of {', '.join(SUITES)}.")] = "core",
    defense: Annotated[list[str] | None, typer.Option(help="By default, all.")] = None,
    seed: Annotated[list[int] | None, typer.Option(help="By default, 1, 2 and 3.")] = None,
    label: Annotated[str, typer.Option(help="A suffix for the defenses' names.")] = "",
    out: Out = Path("runs/benchmark"),
) -> None:
    """Run SUITE as one sweep, and add it to experiments/results/benchmark.csv."""
    if suite not in SUITES:
        raise typer.BadParameter(f"{suite!r} is not one of {', '.join(SUITES)}.")
    defenses = defense or [*sweeps.MAIN_DEFENSES, *sweeps.BASELINES, *sweeps.VARIANTS]
    runs = list(sweeps.plan_runs(suite, defenses, seed or sweeps.SEEDS))
    sweeps.run_sweep(((run.case.name, run.settings) for run in runs), out)
    sweeps.store_results(runs, out, label)


@app.command("table")
def print_tables() -> None:
    """Print the tables of docs/results.md from experiments/results/benchmark.csv."""
    results = tables.read_results()
    # The baselines have only the first seed.
    parts = [tables.build_summary(tables.read_results(sweeps.SEEDS[:1]))]
    parts += [tables.build_target_table(results), tables.build_loss_table(results)]
    parts += [tables.build_suite_table(results, suite) for suite in SUITES if suite != "core"]
    print(*map(tables.format_table, parts), sep="\n\n")


@app.command("fit")
def fit_rule(ablation: bool = False, out: Out = Path("runs/tuning")) -> None:
    """Record the tuning cases, and fit LayerAD's decision rule, or print its ablation table."""
    from . import fitting
    from .measurements import measure_run
    from .training_set import build_training_set
    from .tuning_cases import CASE_COUNT, draw_tuning_case

    cases = list(map(draw_tuning_case, range(CASE_COUNT)))
    sweeps.run_sweep(((case.name, case.settings) for case in cases), out)
    paths = [sweeps.get_run_path(case.settings, out) for case in cases]
    # The oracle fails on a case whose sampled clients are all attackers.
    finished = [index for index, path in enumerate(paths) if (path / "summary.json").exists()]
    data = build_training_set([measure_run(i, cases[i], paths[i]) for i in finished])
    if ablation:
        print(tables.format_table(fitting.build_ablation_table(data, DEFAULT_FALSE_POSITIVE_RATE)))
    else:
        fitting.write_rule(data, f"python -m {__package__} fit")


if __name__ == "__main__":
    app()
