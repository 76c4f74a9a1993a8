"""The commands that set up and run simulations."""

from itertools import starmap
from pathlib import Path
from typing import Annotated

import typer

from fed_app.cli.application import TensorBoard, Workers, app, console
from fed_app.cli.results import generate_report
from fed_app.errors import FedwardError


@app.command("run")
def run_scenario(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SCENARIO]", help="A preset's name or a TOML file. By default, demo."
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run directory. By default, a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out. --set rounds=N extends it.")
    ] = False,
    workers: Workers = None,
    tensorboard: TensorBoard = False,
) -> None:
    """Simulate one federation on Flower."""
    from fed_app.config.settings import parse_assignments
    from fed_app.reporting.events import check_tensorboard_installed, watch_events
    from fed_app.reporting.operator_summary import describe_pending_changes
    from fed_app.reporting.progress import watch_run
    from fed_app.reporting.summaries import describe_run
    from fed_app.simulation.runner import complete_run, prepare_run
    from fed_app.storage.import_guard import format_assignment, get_code_settings
    from fed_app.storage.run_directory import REPORT_FILE

    if tensorboard:
        check_tensorboard_installed()
    run_directory = prepare_run(source, parse_assignments(assignments or []), out, resume)
    scenario = run_directory.scenario
    console.print(
        f"Running {scenario.clients} clients, "
        f"{scenario.count_clients(scenario.attack.share)} of them attackers, "
        f"for {scenario.rounds} rounds on {scenario.data.name}, in {run_directory.path}"
    )
    for line in describe_pending_changes(run_directory):
        console.print(line)
    try:
        with (
            watch_run(console, run_directory) as print_progress,
            watch_events([run_directory], print_progress, enabled=tensorboard) as on_poll,
        ):
            complete_run(run_directory, workers, on_poll)
    except KeyboardInterrupt:
        code_settings = get_code_settings(scenario)
        confirmations = starmap(format_assignment, code_settings.items())
        console.print("Stopped. To continue:", run_directory.resume_command, *confirmations)
        raise
    console.print(
        "", *describe_run(run_directory), f"Report: {run_directory.path / REPORT_FILE}", sep="\n"
    )


@app.command("sweep")
def run_sweep(
    file: Annotated[Path, typer.Argument(help="A scenario file in which values may be lists.")],
    out: Annotated[Path, typer.Option(help="The sweep directory. Finished runs in it are kept.")],
    workers: Workers = None,
    tensorboard: TensorBoard = False,
) -> None:
    """Run a grid of scenarios, and compare them."""
    from fed_app.reporting.events import check_tensorboard_installed, watch_events
    from fed_app.reporting.progress import watch_sweep
    from fed_app.simulation.sweep import Sweep
    from fed_app.storage.run_directory import RESULTS_FILE

    if tensorboard:
        check_tensorboard_installed()
    sweep = Sweep.from_file(file, out)
    run_directories = sweep.run_directories.values()
    finished_count = sum(run.finished for run in run_directories)
    console.print(f"{len(run_directories)} runs, {finished_count} of them finished")
    try:
        with (
            watch_sweep(console, run_directories) as print_progress,
            watch_events(run_directories, print_progress, enabled=tensorboard) as on_poll,
        ):
            sweep.complete_runs(workers, on_poll)
    except KeyboardInterrupt:
        console.print("Stopped. The same command continues the sweep.")
        raise

    from fed_app.reporting.sweep_table import build_sweep_table
    from fed_app.storage.results import load_sweep

    failed = sum(not run.finished for run in run_directories)
    if failed < len(run_directories):
        console.print(build_sweep_table(load_sweep(sweep.out)), soft_wrap=False)
        generate_report(sweep.out)
    console.print(f"Results: {sweep.out / RESULTS_FILE}")
    if failed:
        raise FedwardError(
            f"{failed} of {len(run_directories)} runs failed. {RESULTS_FILE} gives the reasons."
        )


@app.command("prepare")
def prepare_apks(
    source: Annotated[Path, typer.Argument(help="APKs, in a directory or an archive per class.")],
    out: Annotated[Path, typer.Option(help="The output directory for the images.")],
    size: Annotated[int, typer.Option(min=1, help="The images' side, in pixels.")] = 32,
    member: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of APK members. By default, classes.dex and classesN.dex."),
    ] = None,
    workers: Workers = None,
) -> None:
    """Convert CICMalDroid APK files to an image dataset."""
    from fed_app.datasets.apks.preparation import DEX_FILES, prepare_images

    with console.status("Reading APKs") as status:
        prepared = prepare_images(
            source,
            out,
            size=size,
            members=member or DEX_FILES,
            workers=workers or 0,
            progress=lambda done: status.update(f"Read {done:,} files"),
        )
    for name, count in prepared.images.items():
        console.print(f"{name}: {count:,} images")
    for reason, count in prepared.skipped.items():
        console.print(f"Skipped as {reason}: {count:,}, listed in {prepared.skipped_csv_path}")
    console.print(f"Duplicates: {prepared.duplicates:,}")
    console.print(f"Train on it with: --set data.name=cicmaldroid --set data.path={out}")


@app.command("list")
def list_choices() -> None:
    """List the presets, defenses, attacks, models and datasets."""
    from fed_app.config.components import ATTACKS, DATASETS, DEFENSES, LOSSES, MODELS, TRIGGERS
    from fed_app.simulation.presets import PRESETS

    console.print("Presets")
    for name, path in PRESETS.items():
        console.print(f"  {name:<22}{path.read_text().splitlines()[0].removeprefix('# ')}")
    tables = {
        "Defenses (defense.name)": DEFENSES,
        "Attacks (attack.name)": ATTACKS,
        "Triggers (attack.trigger)": TRIGGERS,
        "Adversarial losses (adversarial.loss)": LOSSES,
        "Models (model.name)": MODELS,
        "Datasets (data.name)": DATASETS,
    }
    for title, table in tables.items():
        console.print(f"\n{title}")
        for name, entry in table.items():
            console.print(f"  {name:<22}{entry.summary}")
