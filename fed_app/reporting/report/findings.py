"""The report's sections about the triggers that the defense found, and about its notes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from fed_app.reporting.report.page import Chart, Table
from fed_app.reporting.report.style import create_figure, truncate_label
from fed_app.storage.decision_log import RoundDecisions, TriggerRecord
from fed_app.storage.round_ranges import format_rounds

PANELS_PER_ROW = 5
MAX_IMAGE_SIZE = 2**24
UNCHANGED_COLOR = (0.62, 0.76, 0.88)
CAPTION = (
    "The latest pattern found for each target class in the clients' models. It switches "
    "predictions to that class, and need not equal the attacker's own trigger."
)


def build_findings_sections(
    rounds: Sequence[RoundDecisions], classes: Sequence[str], feature_names: Sequence[str]
) -> Iterator[Chart | Table]:
    """Yield the latest trigger for each target class, and the notes of `rounds`."""
    latest, found_rounds, notes = {}, defaultdict(list), defaultdict(list)
    for decisions in rounds:
        notes[decisions.note].append(decisions.round)
        for trigger in decisions.triggers:
            latest[trigger.target] = trigger
            found_rounds[trigger.target].append(decisions.round)
    triggers = [trigger for _, trigger in sorted(latest.items())]
    labels = {
        target: (
            f"Class {target}" + (f" ({classes[target]})" if target < len(classes) else ""),
            format_rounds(found_rounds[target]),
        )
        for target in latest
    }
    if triggers and all(map(_is_image, triggers)):
        yield _build_trigger_chart(triggers, labels)
    elif triggers:
        yield _build_trigger_table(triggers, labels, feature_names)
    if rows := [(format_rounds(numbers), note) for note, numbers in notes.items() if note]:
        caption = (
            "The defense's notes. backdoor_found means that the global model had learned a "
            "trigger, and backdoor_repaired that it was then unlearned."
        )
        yield Table("Notes", caption, ["Rounds", "Note"], rows, left_aligned=True)


def _is_image(trigger: TriggerRecord) -> bool:
    return len(trigger.shape) == 3 and prod(trigger.shape) <= MAX_IMAGE_SIZE


def _build_trigger_chart(
    triggers: Sequence[TriggerRecord], labels: Mapping[int, tuple[str, str]]
) -> Chart:
    row_count = -(-len(triggers) // PANELS_PER_ROW)
    figure = create_figure(2.7 * row_count, 2.2 * min(len(triggers), PANELS_PER_ROW) + 0.4)
    for index, trigger in enumerate(triggers):
        axes = figure.add_subplot(row_count, min(len(triggers), PANELS_PER_ROW), index + 1)
        axes.imshow(_render_trigger(trigger))
        target, rounds = labels[trigger.target]
        title = f"{truncate_label(target, 28)}\nfound in rounds {truncate_label(rounds, 14)}"
        axes.set(title=title, xticks=[], yticks=[])
        # Without a complete frame, white pixels at the edge merge with the page.
        axes.spines[:].set_visible(True)
    caption = f"{CAPTION} Light blue pixels keep the sample's value."
    return Chart("triggers", "Triggers found", caption, figure, private=True)


def _render_trigger(trigger: TriggerRecord) -> np.ndarray:
    """Return an RGB image. In a pixel that the trigger changes, unchanged channels are 0.5."""
    values = np.full(trigger.shape, np.nan)
    values.flat[list(trigger.indices)] = trigger.values
    is_changed = ~np.isnan(values).all(axis=0)
    channels = np.nan_to_num(values, nan=0.5).clip(0, 1)
    if len(channels) != 3:
        channels = channels.mean(axis=0, keepdims=True)
    return np.where(is_changed[..., None], channels.transpose(1, 2, 0), UNCHANGED_COLOR)


def _build_trigger_table(
    triggers: Sequence[TriggerRecord],
    labels: Mapping[int, tuple[str, str]],
    feature_names: Sequence[str],
) -> Table:
    rows = [
        (
            *labels[trigger.target],
            feature_names[index] if trigger.shape == (len(feature_names),) else f"feature {index}",
            f"{value:.4g}",
        )
        for trigger in triggers
        for index, value in zip(trigger.indices, trigger.values, strict=True)
    ]
    caption = f"{CAPTION} Values are the model's inputs, after data.scaling."
    columns = ["Target", "Found in rounds", "Column", "Value"]
    return Table("Triggers found", caption, columns, rows, left_aligned=True, private=True)
