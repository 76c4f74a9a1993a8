"""The `defense.*` settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fed_app.config.components import (
    DEFENSES,
    MAJORITY_BASED_DEFENSES,
)
from fed_app.config.components.defenses import SAMPLE_BASED_DEFENSES
from fed_app.config.groups.fields import ComponentGroup, require_choice, split_list


class Defense(ComponentGroup):
    """A defense ignores the keys that do not apply to it, so that a sweep can vary `name`."""

    name: Annotated[str, require_choice(DEFENSES, allow_import_path=True)] = "layer-ad"
    anchor_samples: Annotated[int, Field(ge=0)] = 200
    beta: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    num_malicious_clients: Annotated[int, Field(ge=0)] = 1
    max_examples: Annotated[int, Field(ge=0, lt=2**63)] = 0
    cohorts: bool = False
    trusted_nodes: str = ""
    blocked_nodes: str = ""
    mode: Literal["enforce", "monitor"] = "enforce"

    @property
    def uses_cohorts(self) -> bool:
        """Whether `cohorts` is enabled and `name` is in `MAJORITY_BASED_DEFENSES`."""
        return self.cohorts and self.name in MAJORITY_BASED_DEFENSES

    @property
    def trusted_clients(self) -> tuple[str, ...]:
        return split_list(self.trusted_nodes, ",")

    @property
    def blocked_clients(self) -> tuple[str, ...]:
        return split_list(self.blocked_nodes, ",")

    @model_validator(mode="after")
    def _check_controls(self) -> Self:
        if conflicts := sorted(set(self.trusted_clients) & set(self.blocked_clients)):
            raise ValueError(
                f"defense.trusted-nodes and defense.blocked-nodes both have {conflicts[0]!r}."
            )
        if self.mode == "monitor" and self.name == "backdoor-indicator":
            raise ValueError(
                "defense.name = 'backdoor-indicator' changes the model that clients train, "
                "so it does not support defense.mode = 'monitor'."
            )
        return self

    @model_validator(mode="after")
    def _check_anchor_samples(self) -> Self:
        if self.name in SAMPLE_BASED_DEFENSES and not self.anchor_samples:
            raise ValueError(f"defense.name = {self.name!r} needs defense.anchor-samples above 0.")
        if self.uses_cohorts and not self.anchor_samples:
            raise ValueError("defense.cohorts needs defense.anchor-samples above 0.")
        return self
