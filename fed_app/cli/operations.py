"""The commands with which an operator inspects a run's clients, and undoes rounds."""

from pathlib import Path
from typing import Annotated

import typer

from fed_app.cli.application import app, console

RunPath = Annotated[Path, typer.Argument(help="A run directory. The run may be in progress.")]
Client = Annotated[str, typer.Option(metavar="ID", help="A client's id or name.")]


@app.command("explain")
def print_explanation(directory: RunPath, client: Client) -> None:
    """Show a client's scores, signals and decisions, and when it can return."""
    from fed_app.reporting.explain import explain_client

    for part in explain_client(directory, client):
        console.print(part, soft_wrap=isinstance(part, str))


@app.command("name")
def name_client(
    directory: RunPath,
    name: Annotated[str, typer.Argument(help="The new name. An empty one removes the name.")],
    client: Client,
) -> None:
    """Give a client a name, for reports and `fedward explain`."""
    from fed_app.reporting.labels import format_client
    from fed_app.storage.node_names import read_names, set_name
    from fed_app.storage.run_directory import RunDirectory

    run_directory = RunDirectory(directory.expanduser().resolve())
    client_id = set_name(run_directory, client, name)
    console.print(f"Client {format_client(client_id, read_names(run_directory))}")


@app.command("rollback")
def roll_back(
    directory: RunPath,
    last_round: Annotated[
        int, typer.Option("--round", min=0, help="The last round to keep. 0 keeps none.")
    ],
    out: Annotated[Path, typer.Option(help="The new run's directory, which is new or empty.")],
    total_rounds: Annotated[
        int | None, typer.Option(help="The new run's last round. By default, the original's.")
    ] = None,
) -> None:
    """Start a new run from a past round. The original run is not changed."""
    from fed_app.reporting.operator_summary import describe_pending_changes, describe_resume
    from fed_app.storage.rollback import roll_back_run
    from fed_app.storage.run_directory import RunDirectory

    source = RunDirectory(directory.expanduser().resolve())
    new_run = roll_back_run(source, last_round, out, round_count=total_rounds)
    console.print(*describe_pending_changes(new_run), describe_resume(new_run), sep="\n")
