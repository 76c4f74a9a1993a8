"""The `train.*` settings."""

from typing import Annotated, Literal

from pydantic import Field

from fed_app.config.groups.fields import Count, Group, Positive


class Train(Group):
    epochs: Count = 10
    batch_size: Count = 64
    lr: Positive = 0.01
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_gradient_norm: Annotated[float, Field(ge=0)] = 0.0
    lr_schedule: Literal["constant", "step", "cosine"] = "constant"
    lr_step_rounds: Annotated[int, Field(ge=0)] = 0
    lr_step_factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    augmentation: Literal["none", "crop", "flip", "crop-flip"] = "none"
