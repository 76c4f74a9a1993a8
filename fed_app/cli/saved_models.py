"""The commands that test a run's saved model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fed_app.cli.application import app, console

if TYPE_CHECKING:
    from fed_app.config.settings import Settings

BACKDOOR_EXIT_CODE = 3

FinishedRun = Annotated[Path, typer.Argument(help="The directory of a finished run.")]
ConfirmedModel = Annotated[
    str | None,
    typer.Option(help="The run's model.name, to confirm importing a package.module:factory."),
]
Confirmations = Annotated[
    list[str] | None,
    typer.Option(
        "--confirm",
        metavar="KEY=VALUE",
        help="Confirm the run's custom data.name, data.options, model.options or model.checkpoint.",
    ),
]


@app.command("evaluate")
def evaluate_model(
    directory: FinishedRun,
    attack: Annotated[str, typer.Option(help="pgd, fgsm or autoattack.")] = "pgd",
    eps: Annotated[
        float | None, typer.Option(min=0, max=1, help="By default, the run's adversarial.eps.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="How many test samples to attack.")] = 1000,
    model: ConfirmedModel = None,
    assignments: Confirmations = None,
) -> None:
    """Measure a saved model's accuracy under attack."""
    from fed_app.reporting.saved_model import evaluate_saved_model

    confirmed = _parse_confirmations(model, assignments)
    console.print(evaluate_saved_model(directory, attack, eps, samples, confirmed))


@app.command("audit")
def audit_model(
    directory: FinishedRun,
    repair: Annotated[
        bool, typer.Option("--repair", help="Also write model-repaired.pt, if there is a backdoor.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the samples and the search.")] = 0,
    model: ConfirmedModel = None,
    assignments: Confirmations = None,
) -> None:
    """Test a saved model for a backdoor. Exits with 3 if it finds one."""
    from fed_app.reporting.audit_summary import describe_audit, describe_repair
    from fed_app.reporting.saved_model_audit import open_run_audit

    with open_run_audit(directory, _parse_confirmations(model, assignments), seed) as run:
        audit = run.audit_model()
        console.print(*describe_audit(run, audit), sep="\n")
        if repair and audit.backdoors:
            console.print("", *describe_repair(run, run.repair_model(audit)), sep="\n")
    raise typer.Exit(BACKDOOR_EXIT_CODE if audit.backdoors else 0)


def _parse_confirmations(model: str | None, assignments: list[str] | None) -> Settings:
    from fed_app.config.settings import parse_assignments

    return parse_assignments(assignments or []) | ({"model.name": model} if model else {})
