"""The `fedward` command. Subcommands import lazily to keep `--help` fast."""

import io
import sys

# Importing a module registers its commands.
from fed_app.cli import operations, results, saved_models, simulations
from fed_app.cli.application import app
from fed_app.errors import FedwardError

__all__ = ["app", "main", "operations", "results", "saved_models", "simulations"]


def main() -> None:
    """Run the command, and print a `FedwardError` or an `OSError` without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Some locales cannot encode ± or class names.
    try:
        app()
    except (FedwardError, OSError) as error:
        sys.exit(f"Error: {error}")
