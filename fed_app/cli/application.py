"""The Typer application, its console, and the options that several commands share."""

from typing import Annotated

import typer
from rich.console import Console

app = typer.Typer(
    help="Federated learning that withstands backdoor attackers and adversarial examples.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Markup is off, so that text from users or clients is printed literally.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
if not console.is_terminal:
    console.width = 200  # Avoids wrapping tables at 80 columns in redirected output.

Workers = Annotated[
    int | None,
    typer.Option(min=1, help="The number of worker processes. By default, one per core."),
]
TensorBoard = Annotated[
    bool, typer.Option("--tensorboard", help="Write each run's metrics as TensorBoard events.")
]
