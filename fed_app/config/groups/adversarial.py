"""The `adversarial.*` settings."""

from typing import Annotated, Literal

from pydantic import Field

from fed_app.config.components import (
    LOSSES,
)
from fed_app.config.groups.fields import ComponentGroup, Count, Fraction, Positive, require_choice


class Adversarial(ComponentGroup):
    rate: Fraction = 0.0
    loss: Annotated[str, require_choice(LOSSES, allow_import_path=True)] = "trades"
    selection: Literal["known", "auto"] = "known"
    eps: Fraction = 0.1
    step: Positive = 0.02
    steps: Count = 10
    test_every: Annotated[int, Field(ge=0)] = 0
    test_samples: Count = 1000

    @property
    def training_step_count(self) -> int:
        """The attack steps that `loss` takes for each batch."""
        return 1 if self.loss == "n-fgsm" else self.steps
