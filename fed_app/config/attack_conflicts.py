"""Finds `attack.*` settings that are incompatible with each other or with the task."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fed_app.config.scenario import Scenario

IMAGE_TRIGGERS = ("square", "sig", "wanet", "ftrojan")


def find_attack_conflicts(scenario: Scenario, *, is_table: bool) -> Iterator[str]:
    """Yield an error message for each conflict. `is_table` is true if the inputs are rows."""
    attack = scenario.attack
    if attack.has_stopped(attack.start):
        yield f"attack.stop = {attack.stop} is before attack.start = {attack.start}."
    if attack.label_mapping != "all-to-one" and scenario.task == "regression":
        yield f"attack.label-mapping = {attack.label_mapping!r} needs task = 'classification'."
    if is_table and attack.trigger in IMAGE_TRIGGERS:
        yield f"attack.trigger = {attack.trigger!r} needs images, but the inputs are table rows."
    if attack.trigger != "edge-case":
        return
    if attack.label_mapping != "all-to-one" or scenario.task == "regression":
        yield (
            "attack.trigger = 'edge-case' uses inputs without a true label, so it needs "
            "task = 'classification' and attack.label-mapping = 'all-to-one'."
        )
    path = attack.trigger_arguments.get("path")
    if path is None and is_table:
        yield "attack.trigger = 'edge-case' on table rows needs attack.options.path, a .npy file."
    # Flower's processes have another working directory.
    if path is not None and not (type(path) is str and Path(path).is_absolute()):
        yield f"attack.options: path = {path!r} must be an absolute path."
