"""The `attack.*` settings."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fed_app.config.components import (
    ATTACKS,
    TRIGGERS,
)
from fed_app.config.components.attacks import ATTACK_OPTIONS
from fed_app.config.groups.fields import ComponentGroup, Count, Fraction, Positive, require_choice

OptionalCount = Annotated[int, Field(ge=0, le=1_000_000)]


class Attack(ComponentGroup):
    name: Annotated[str, require_choice(ATTACKS, allow_import_path=True)] = "backdoor"
    share: Fraction = 0.0
    trigger: Annotated[str, require_choice(TRIGGERS, allow_import_path=True)] = "fixed"
    target: Annotated[int, Field(ge=0)] = 8
    # The label offset of a regression backdoor, in standard deviations of the labels.
    shift: float = 2.0
    poison_rate: Fraction = 0.5
    start: Count = 1
    every: Count = 1
    groups: Annotated[int, Field(ge=1, le=4)] = 1
    scale: Positive = 1.0
    norm_limit: Annotated[float, Field(ge=0)] = 0.0
    mask: Annotated[float, Field(ge=0, lt=1)] = 0.0
    noise: Annotated[float, Field(ge=0)] = 0.0
    stealth: Annotated[float, Field(ge=0)] = 0.0
    cover: Literal["none", "claim", "train"] = "none"
    label_mapping: Literal["all-to-one", "one-to-one", "all-to-all"] = "all-to-one"
    source: Annotated[int, Field(ge=0)] = 1
    # The last round of the attack, or 0 if it never stops.
    stop: OptionalCount = 0
    # 0 selects `train.epochs` and `train.lr`.
    epochs: OptionalCount = 0
    lr: Annotated[float, Field(ge=0)] = 0.0
    lr_step_epochs: OptionalCount = 0
    clean_epochs: OptionalCount = 0
    frozen_layers: OptionalCount = 0

    @field_validator("shift")
    @classmethod
    def _check_shift(cls, shift: float) -> float:
        if not shift:
            raise ValueError("should be a positive or negative number of standard deviations")
        return shift

    @property
    def attack_arguments(self) -> dict[str, Any]:
        """All parsed `options` for a custom attack, or a built-in attack's `ATTACK_OPTIONS`."""
        options = self.keyword_arguments
        keys = ATTACK_OPTIONS.get(self.name, ()) if self.name in ATTACKS else options
        return {key: value for key, value in options.items() if key in keys}

    @property
    def trigger_arguments(self) -> dict[str, Any]:
        """The parsed `options` that are not in `attack_arguments`."""
        attack_keys = self.attack_arguments.keys()
        return {key: item for key, item in self.keyword_arguments.items() if key not in attack_keys}

    def get_group_target(self, group: int, class_count: int) -> int:
        """Return the target class of attacker group `group`."""
        return (self.target + group) % class_count

    def has_stopped(self, server_round: int) -> bool:
        """Whether `server_round` is after a nonzero `stop`."""
        return 0 < self.stop < server_round

    def is_active(self, server_round: int) -> bool:
        """Whether the attack is enabled in `server_round`. Otherwise attackers train honestly."""
        is_in_period = server_round >= self.start and not self.has_stopped(server_round)
        return is_in_period and (server_round - self.start) % self.every == 0
