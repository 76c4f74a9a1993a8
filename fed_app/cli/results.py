"""The commands that read a run's results."""

from pathlib import Path
from typing import Annotated

import typer

from fed_app.cli.application import TensorBoard, app, console


@app.command("report")
def generate_report(
    directory: Annotated[Path, typer.Argument(help="A run or sweep directory.")],
    paper: Annotated[
        bool,
        typer.Option("--paper", help="Add figures as PDF and SVG, tables as LaTeX and Markdown."),
    ] = False,
    tensorboard: TensorBoard = False,
) -> None:
    """Write a self-contained HTML report, and export the plots as image files."""
    from fed_app.reporting.report import write_report

    console.print(f"Report: {write_report(directory, paper=paper, tensorboard=tensorboard)}")


@app.command("replay")
def replay_run(
    directory: Annotated[Path, typer.Argument(help="A run with record-rounds = true.")],
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change one defense.* setting."),
    ] = None,
) -> None:
    """Score a defense on a run's recorded rounds, without training."""
    from fed_app.config.settings import parse_assignments
    from fed_app.reporting.replay_summary import describe_replay

    console.print(*describe_replay(directory, parse_assignments(assignments or [])), sep="\n")
