"""The weighting of SFAT (Zhu et al., ICLR 2023), with losses that the server measures."""

import math
from dataclasses import replace

import numpy as np

from ..arrays import State
from ..layout import Layout
from ..probe import Predictor, Probe, compute_log_softmax, compute_sample_losses
from ..state import load_components, save_components
from ..updates import Updates
from .mean import MeanRule
from .rule import Combination, Rule

_NO_GRADIENT_MESSAGE = "SFAT needs input gradients, but its probe has no backward function"


class SfatRule(Rule):
    """Applies `rule`, with `weight_ratio` times the weight for the lowest adversarial loss.

    A client's score is its model's mean cross-entropy on the samples of `probe`, after `steps` of
    L∞ PGD within `epsilon`. The attack starts at the clean inputs and stays within their range of
    values. Assumes that every client with positive trust is honest. The default `rule` is
    `MeanRule`.
    """

    def __init__(
        self,
        *,
        probe: Probe,
        epsilon: float,
        steps: int = 10,
        step_size: float | None = None,
        weight_ratio: float = 1.2,
        rule: MeanRule | None = None,
    ) -> None:
        if not (probe.supports_triggers and probe.task == "classification"):
            raise ValueError(
                'SFAT needs a probe with task="classification" and one float array as inputs'
            )
        step_size = epsilon / 4 if step_size is None else step_size
        for name, value, minimum in [
            ("epsilon", epsilon, 0),
            ("step_size", step_size, 0),
            ("weight_ratio", weight_ratio, 1),
        ]:
            if not minimum <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least {minimum}, not {value}")
        if not isinstance(steps, int) or steps < 1:
            raise ValueError(f"steps must be an integer of at least 1, not {steps!r}")
        if not isinstance(rule, MeanRule | None):
            raise TypeError(f"rule must be a MeanRule, which has weights, not {rule!r}")
        self.probe = probe
        self.epsilon = epsilon
        self.steps = steps
        self.step_size = step_size
        self.weight_ratio = weight_ratio
        self.rule = rule or MeanRule()

    def check_model(self, layout: Layout) -> None:
        self.probe.check_model(layout)
        if not self.probe.compute_signature(layout.arrays).is_differentiable:
            raise ValueError(_NO_GRADIENT_MESSAGE)
        self.rule.check_model(layout)

    def state_dict(self) -> State:
        return save_components({"inner": self.rule})

    def load_state_dict(self, state: State) -> None:
        load_components({"inner": self.rule}, state)

    def combine(self, updates: Updates) -> Combination:
        networks = (self.probe.load_client_model(updates, row) for row in range(len(updates)))
        losses = np.array([self._compute_adversarial_loss(network) for network in networks])
        trust = updates.trust.astype(float)
        if np.isfinite(losses.min()):
            trust[losses.argmin()] *= self.weight_ratio
        return replace(self.rule.combine(replace(updates, trust=trust)), scores=losses)

    @np.errstate(all="ignore")
    def _compute_adversarial_loss(self, network: Predictor) -> float:
        """Return the mean loss under PGD, or infinity if the outputs are not finite."""
        inputs = clean = np.asarray(self.probe.inputs)
        labels = self.probe.labels
        lower = np.maximum(clean - self.epsilon, clean.min())
        upper = np.minimum(clean + self.epsilon, clean.max())
        for _ in range(self.steps):
            logits, backward = network(inputs)
            if backward is None:
                raise ValueError(_NO_GRADIENT_MESSAGE)
            errors = np.exp(compute_log_softmax(logits))
            errors[np.arange(len(labels)), labels] -= 1
            stepped = inputs + self.step_size * np.sign(backward(errors))
            inputs = stepped.clip(lower, upper).astype(clean.dtype)
        loss = float(compute_sample_losses(network(inputs)[0], labels).mean())
        return loss if math.isfinite(loss) else math.inf
