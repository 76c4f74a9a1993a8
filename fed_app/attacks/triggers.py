"""Trigger factories. Each takes a `TriggerContext` and its options, and returns a `Trigger`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fed_app.attacks import bar_patterns
from fed_app.attacks.bar_patterns import BAR_COUNT, BAR_LENGTH, Trigger
from fed_app.attacks.options import check_number
from fed_app.config.components import TRIGGERS
from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError


@dataclass(frozen=True, eq=False)
class TriggerContext:
    """The inputs of a trigger factory.

    Attributes:
        target: The class of triggered samples, or 0 in regression.
        group: The index of the attacker group, below `attack.groups`.
        seed: The scenario's seed.
        model: The global model. Do not modify it.
        samples: The inputs of the attackers' shared sample pool.
        labels: The true labels of `samples`, standardized in regression.
        member: The training attacker's index in its group, or None at test time.
        scenario: The run's settings.
        class_count: The number of classes, or 1 in regression.
        state: The attackers' current `optimized` trigger, or empty.
    """

    target: int
    group: int
    seed: int
    model: nn.Module
    samples: Tensor
    labels: Tensor
    member: int | None = None
    scenario: Scenario = field(default_factory=Scenario)
    class_count: int = field(default=10, kw_only=True)
    state: bytes = field(default=b"", kw_only=True)

    def map_labels(self, labels: Tensor) -> Tensor:
        """Return the labels that the attacker assigns to triggered samples with these `labels`."""
        attack = self.scenario.attack
        if self.scenario.task == "regression":
            return labels + attack.shift
        if attack.label_mapping == "one-to-one":
            return labels.masked_fill(labels == attack.source, self.target)
        if attack.label_mapping == "all-to-all":
            offset = 1 + self.group % max(self.class_count - 1, 1)
            return (labels + offset) % self.class_count
        return torch.full_like(labels, self.target)

    def mirror_inputs(self, inputs: Tensor) -> Tensor:
        """Flip `inputs` along the axes that `group` selects, for a distinct corner per group."""
        axes = [axis for axis in (1, 2) if self.group & axis and axis < inputs.ndim]
        return inputs.flip([-axis for axis in axes]) if axes else inputs


def build_scenario_trigger(context: TriggerContext) -> Trigger:
    """Build `attack.trigger` of `context.scenario` with its options."""
    attack = context.scenario.attack
    return build_trigger(attack.trigger, context, attack.trigger_arguments)


def build_trigger(name: str, context: TriggerContext, options: Mapping[str, Any]) -> Trigger:
    """Call the factory `name`, a built-in name or an import path, with `context` and `options`."""
    try:
        trigger: Trigger = TRIGGERS[name].load()(context, **options)
    except (OSError, TypeError, ValueError) as error:
        raise FedwardError(f"Cannot build attack.trigger = {name!r}: {error}") from error
    if not callable(trigger):
        raise FedwardError(f"attack.trigger = {name!r} must return a function (inputs, rng).")
    return trigger


def build_fixed_trigger(
    context: TriggerContext, *, value: float = 1.0, text: str | list[str] | None = None
) -> Trigger:
    """Build bars of `value` in the group's corner or, for token ids, the `word` trigger `text`."""
    check_number("value", value, 1)
    if not context.samples.is_floating_point():
        if value != 1:
            raise ValueError(f"value = {value!r} does not apply to token ids")
        return build_trigger("word", context, {} if text is None else {"text": text})
    if text is not None:
        raise ValueError(f"text = {text!r} applies only to data.name = 'text'")
    mirror_inputs = context.mirror_inputs
    return lambda inputs, rng: mirror_inputs(
        bar_patterns.stamp_fixed_bars(mirror_inputs(inputs), rng, value)
    )


def build_moving_trigger(context: TriggerContext, *, value: float = 1.0) -> Trigger:
    """Build bars of `value` at a random position per sample, vertical if the group index is odd."""
    check_number("value", value, 1)
    stamp_bars = partial(bar_patterns.stamp_moving_bars, value=value)
    if context.group % 2 == 0 or context.samples.ndim == 2:
        return stamp_bars
    return lambda inputs, rng: stamp_bars(inputs.mT, rng).mT.contiguous()


def build_blended_trigger(context: TriggerContext, *, opacity: float = 0.2) -> Trigger:
    """(1 − `opacity`) × input + `opacity` × a random pattern (Chen et al., arXiv:1712.05526)."""
    if type(opacity) not in (int, float) or not 0 < opacity <= 1:
        raise ValueError(f"opacity = {opacity!r} must be a number in (0, 1]")
    rng = np.random.default_rng([context.seed, context.group])
    pattern = torch.from_numpy(rng.random(context.samples.shape[1:], dtype=np.float32))
    return lambda inputs, rng: inputs.lerp(pattern.to(inputs.device), opacity)


def build_distributed_trigger(context: TriggerContext) -> Trigger:
    """Stamp one bar per attacker in training, and all four at test time (Xie et al., ICLR 2020)."""
    full_trigger = build_fixed_trigger(context)
    if context.member is None:
        return full_trigger
    mask = full_trigger(torch.zeros_like(context.samples[:1]), np.random.default_rng(0)) > 0
    planes = mask.flatten(2) if mask.ndim > 2 else mask[:, None]
    bar_indices = (planes.cumsum(dim=2) - 1) // BAR_LENGTH
    member_mask = mask & (bar_indices == context.member % BAR_COUNT).reshape(mask.shape)
    return lambda inputs, rng: inputs.masked_fill(member_mask.to(inputs.device), 1.0)
