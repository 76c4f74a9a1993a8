"""Data poisoning, as a job's `data_transform`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fed_app.attacks.bar_patterns import Trigger


@dataclass(frozen=True)
class CoveredTrigger:
    """A trigger that is trained together with cover samples, which keep their labels.

    `apply_cover` transforms `cover_ratio` cover samples for each poisoned sample.
    """

    apply_trigger: Trigger
    apply_cover: Trigger
    cover_ratio: float

    def __call__(self, inputs: Tensor, rng: np.random.Generator) -> Tensor:
        return self.apply_trigger(inputs, rng)


@dataclass(frozen=True)
class Poisoning:
    """Stamps `trigger` on the fraction `rate` of an epoch's samples, and relabels them.

    `target` is the new class, or a function from the true labels to the new labels.
    """

    trigger: Trigger
    target: int | Callable[[Tensor], Tensor]
    rate: float

    def __call__(
        self, inputs: Tensor, labels: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Modify a random subset of `inputs` and `labels` in place."""
        # Stochastic rounding keeps the expected fraction at `rate` on small shards.
        count = int(self.rate * len(labels) + rng.random())
        order = torch.from_numpy(rng.permutation(len(labels))).to(labels.device)
        indices, remaining = order[:count], order[count:]
        inputs.index_copy_(0, indices, self.trigger(inputs.index_select(0, indices), rng))
        labels[indices] = self.target(labels[indices]) if callable(self.target) else self.target
        if isinstance(self.trigger, CoveredTrigger):
            # Half of `remaining` stays clean, or the model would see no unmodified sample.
            covered = remaining[: min(round(self.trigger.cover_ratio * count), len(remaining) // 2)]
            inputs[covered] = self.trigger.apply_cover(inputs[covered], rng)
        return inputs, labels
