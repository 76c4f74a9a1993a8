"""Describes an audit and a repair for the console, and draws the patterns found in images."""

from collections.abc import Iterator

import numpy as np

from fed_app.reporting.labels import escape_text
from fed_app.reporting.metrics import format_metric
from fed_app.reporting.report.samples import build_samples_chart
from fed_app.reporting.report.style import apply_style
from fed_app.reporting.saved_model_audit import Repair, RunAudit
from fed_app.storage.file_writing import write_atomically
from fed_app.strategies.audit import AuditResult, Finding

IMAGE_SAMPLE_COUNT = 7
# A dense pattern changes every column, so only the largest changes are listed.
DENSE_COLUMN_COUNT = 10


def describe_audit(run: RunAudit, audit: AuditResult) -> Iterator[str]:
    """Yield the lines of the result. For images, write each pattern to the run directory."""
    if not run.saved.dataset.classes:
        yield "For regression, both misses and false alarms are common."
    best, samples = audit.candidates[0], f"{audit.sample_count:,} clean samples"
    if not audit.backdoors:
        yield f"No backdoor found on {samples}."
        yield f"The highest score is {best.score:.2f}, and the threshold is 1."
        yield "The audit misses some backdoors, such as those without a common trigger."
        return
    yield f"Backdoor found on {samples}: {_format_targets(run, audit)}."
    for finding in audit.backdoors:
        yield ""
        yield (
            f"A {finding.kind} pattern (score {finding.score:.2f}, threshold 1) switches "
            f"{finding.switched_share:.0%} of the samples to {_format_target(run, finding.target)}"
            f", against {finding.reference_share:.0%} in the reference model."
        )
        if finding.pattern.offset.ndim == 1:
            yield from _describe_columns(run, finding)
        else:
            yield _write_image(run, finding)


def describe_repair(run: RunAudit, repair: Repair) -> Iterator[str]:
    """Yield the repair's cost, and whether the repaired model passes the audit."""
    yield f"Repaired model: {escape_text(str(repair.path))}"
    is_classifier = "accuracy" in repair.metrics_before
    key, name, unit = ("accuracy", "Accuracy", "%") if is_classifier else ("rmse", "RMSE", "")
    before, after = repair.metrics_before[key], repair.metrics_after[key]
    cost = f"{100 * (before - after):z.1f} points" if is_classifier else f"{after - before:z.3g}"
    yield (
        f"{name} on {repair.held_out_count:,} samples that the repair did not train on: "
        f"{format_metric(key, before)}{unit} before, {format_metric(key, after)}{unit} after, "
        f"a cost of {cost}."
    )
    score = f"highest score {repair.audit.candidates[0].score:.2f}"
    if repair.audit.backdoors:
        yield f"Its audit still finds a backdoor: {_format_targets(run, repair.audit)} ({score})."
    else:
        yield f"Its audit finds no backdoor ({score}). Part of the backdoor may remain."


def _format_targets(run: RunAudit, audit: AuditResult) -> str:
    return ", ".join(_format_target(run, target) for target in audit.targets)


def _format_target(run: RunAudit, target: int) -> str:
    if classes := run.saved.dataset.classes:
        name = "" if classes[target] == str(target) else f" ({classes[target]})"
        return escape_text(f"class {target}{name}")
    return ("a lower prediction", "a higher prediction")[target]


def _describe_columns(run: RunAudit, finding: Finding) -> Iterator[str]:
    offset, means = finding.pattern.offset, run.samples.inputs.mean(axis=0)
    names = run.saved.dataset.feature_names or [f"feature {i}" for i in range(len(offset))]
    if finding.kind == "sparse":
        yield "It sets these columns, in the values after data.scaling:"
        columns, template = np.flatnonzero(finding.pattern.scale == 0), "{:.3g}"
    else:
        yield "It adds most to these columns, in the values after data.scaling:"
        columns, template = np.argsort(-abs(offset))[:DENSE_COLUMN_COUNT], "{:+.3g}"
    for column in columns:
        value = template.format(offset[column])
        yield f"  {escape_text(names[column])}: {value} (clean mean {means[column]:.3g})"


def _write_image(run: RunAudit, finding: Finding) -> str:
    """Draw the pattern at full contrast on gray, and on samples of other classes."""
    rows = np.flatnonzero(run.samples.labels != finding.target)[:IMAGE_SAMPLE_COUNT]
    clean = run.samples.take_samples(rows).to_model_inputs()
    gray = np.full_like(clean[:1], 0.5)
    change = finding.pattern.scale * gray + finding.pattern.offset - gray
    pattern = gray + change / (2 * abs(change).max() or 1)
    stamped = np.concatenate([pattern, finding.pattern.stamp_inputs(clean)])
    path = run.path / f"audit-{finding.target}-{finding.kind}.png"
    try:
        with apply_style(), write_atomically(path, private=True) as file:
            chart = build_samples_chart(np.concatenate([gray, clean]), stamped, "switched")
            chart.figure.savefig(file, format="png")
    except OSError as error:  # A read-only directory must not hide the result.
        return escape_text(f"Cannot write the pattern's image: {error}")
    return escape_text(f"Image: {path}")
