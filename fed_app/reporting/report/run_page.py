"""The report page of a run."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fed_app.config.scenario import Scenario
from fed_app.config.settings import DEFAULTS, flatten_tables, to_settings
from fed_app.reporting.client_history import read_last_graph
from fed_app.reporting.labels import format_client
from fed_app.reporting.metrics import format_metric
from fed_app.reporting.operator_summary import describe_change, describe_nodes
from fed_app.reporting.report.confusion import build_confusion_chart
from fed_app.reporting.report.curves import build_curves_chart
from fed_app.reporting.report.findings import build_findings_sections
from fed_app.reporting.report.flagged import build_flagged_sections
from fed_app.reporting.report.graph import build_graph_chart
from fed_app.reporting.report.page import Chart, Page, Table
from fed_app.reporting.report.predictions import build_predictions_chart
from fed_app.reporting.report.samples import build_samples_chart
from fed_app.reporting.report.verdicts import build_verdicts_chart
from fed_app.reporting.summaries import describe_defense, describe_durability, describe_outcome
from fed_app.storage.changes import read_changes
from fed_app.storage.data_record import DataRecord, read_data_record
from fed_app.storage.decision_log import WOULD_EXCLUDE, get_decision, read_decisions
from fed_app.storage.node_names import read_names
from fed_app.storage.run_directory import EVIDENCE_FILE, RunDirectory

# A reason's per-client score, without which clients with the same cause share a table row.
CLIENT_SCORE_PATTERN = re.compile(r"\b(z_)?score=[^ ,]+, ")


def build_run_page(run_directory: RunDirectory) -> Page:
    """Build the report page of a finished, failed or unfinished run."""
    title = f"Fedward run: {run_directory.path.name}"
    if run_directory.finished:
        details = " ".join([*describe_defense(run_directory), *describe_durability(run_directory)])
        return Page(
            title,
            describe_outcome(run_directory),
            details,
            _build_sections(run_directory, run_directory.read_summary()),
        )
    state = (
        f"This run failed: {run_directory.error}"
        if run_directory.error
        else "This run has not finished."
    )
    round_count = len(run_directory.read_rounds())
    details = f"It has recorded {round_count} of {run_directory.scenario.rounds} rounds."
    if run_directory.scenario.defense.mode == "monitor":
        details += " It is in monitor mode, so the defense's decisions do not affect the model."
    details = " ".join([details, *describe_nodes(run_directory, round_count)])
    return Page(title, state, details, _build_sections(run_directory, {}))


def _build_sections(
    run_directory: RunDirectory, summary: Mapping[str, Any]
) -> Iterator[Chart | Table | None]:
    scenario, rounds = run_directory.scenario, run_directory.read_rounds()
    clients = list(run_directory.read_clients(up_to=len(rounds)))
    names, record = read_names(run_directory), read_data_record(run_directory) or DataRecord()
    # A plot has room for a client's name or for its id, but not for both.
    named_rows = [row | {"client": names.get(row["client"], row["client"])} for row in clients]
    last_rows = [row for row in clients if int(row["round"]) == len(rounds)]
    evidence = {} if summary else read_last_graph(run_directory, len(rounds))
    if summary and (run_directory.path / EVIDENCE_FILE).exists():
        with np.load(run_directory.path / EVIDENCE_FILE, allow_pickle=False) as archive:
            evidence = dict(archive)
    yield build_curves_chart(rounds, has_attackers=scenario.has_attackers_by(len(rounds)))
    yield _build_changes_table(run_directory, names)
    yield build_verdicts_chart(named_rows)
    yield _build_reasons_table(last_rows, names)
    yield from build_flagged_sections(run_directory, clients, names)
    # Without each client's evidence, the decisions of a long run fit in memory.
    findings = [
        decisions.model_copy(update={"clients": {}})
        for decisions in read_decisions(run_directory, len(rounds))
    ]
    yield from build_findings_sections(findings, summary.get("classes", ()), record.feature_names)
    if "correlation" in evidence:
        latest_rows = {row["client"]: named for row, named in zip(clients, named_rows, strict=True)}
        yield build_graph_chart(
            evidence["correlation"], [latest_rows[client] for client in evidence["clients"]]
        )
    if summary.get("confusion"):
        caption = "The last round's model, on the clean test samples."
        yield build_confusion_chart({"": summary["confusion"]}, summary["classes"], caption)
    if histogram := summary.get("prediction_histogram"):
        yield build_predictions_chart(histogram["edges"], histogram["counts"])
    # Token ids are not plotted: decoding would load the tokenizer in the run's `model.name`.
    if "clean" in evidence and evidence["clean"].dtype.kind == "f":
        objective = _describe_objective(scenario, summary)
        yield build_samples_chart(evidence["clean"], evidence["triggered"], objective)
    yield _build_columns_table(record)
    changed = [item for item in to_settings(scenario).items() if item[1] != DEFAULTS[item[0]]]
    environment = flatten_tables({key: summary.get(key, {}) for key in ("versions", "hardware")})
    caption = "The settings that differ from the defaults. scenario.toml lists all settings."
    yield Table(
        "Configuration",
        caption,
        ["Key", "Value"],
        [*changed, *environment.items()],
        left_aligned=True,
    )


def _describe_objective(scenario: Scenario, summary: Mapping[str, Any]) -> str:
    if scenario.task == "regression":
        shift = format_metric("prediction_shift", scenario.attack.shift * summary["label_std"])
        return f"predicted with an offset of {shift}"
    if scenario.attack.label_mapping == "all-to-all":
        return "classified as the next class"
    return f"classified as {summary['classes'][scenario.attack.target % len(summary['classes'])]}"


def _build_columns_table(record: DataRecord) -> Table | None:
    groups = {
        "Label": record.label_column,
        "Features": ", ".join(record.feature_columns),
        "Ignored": ", ".join(record.ignored_columns),
    }
    rows = [row for row in groups.items() if row[1]]
    caption = "The role of each dataset column in this run."
    return Table("Columns", caption, ["Role", "Columns"], rows, left_aligned=True) if rows else None


def _build_changes_table(run_directory: RunDirectory, names: Mapping[str, str]) -> Table | None:
    changes = read_changes(run_directory)
    rows = [(change.round, change.time, describe_change(change, names)) for change in changes]
    caption = "The operator's changes, each with the first round that it affected."
    columns = ["From round", "Time", "Change"]
    return Table("Changes", caption, columns, rows, left_aligned=True) if rows else None


def _build_reasons_table(
    clients: Sequence[Mapping[str, str]], names: Mapping[str, str]
) -> Table | None:
    by_reason = defaultdict(list)
    for row in clients:
        if row["reason"]:
            reason = CLIENT_SCORE_PATTERN.sub("", row["reason"].removeprefix(WOULD_EXCLUDE))
            by_reason[get_decision(row).capitalize(), reason].append(
                format_client(row["client"], names)
            )
    rows = [(*key, ", ".join(labels)) for key, labels in sorted(by_reason.items())]
    caption = "The defense's reasons in the last round. clients.csv has all rounds, with scores."
    columns = ["Verdict", "Reason", "Clients"]
    return Table("Reasons", caption, columns, rows, left_aligned=True) if rows else None
