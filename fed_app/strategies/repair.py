"""Audits the new global model for the triggers found in clients' models, and unlearns them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from .arrays import Array
from .buffers import assemble_model
from .correction_limit import compute_max_loss
from .descent import BATCH_SIZE, GradientDescent, to_training_targets
from .detectors.detector import FoundTrigger
from .probe import Probe
from .rules import Combination
from .updates import Updates
from .whitening import compute_input_spectra

# The gain in the target's probability from which a model has the backdoor, and a repair's goal.
BACKDOOR_GAIN, REPAIRED_GAIN = 0.1, 0.02
MAX_STEP_COUNT, CHECK_INTERVAL, AUDIT_SAMPLE_COUNT = 40, 10, 64
LEARNING_RATE = 0.004
# A projected gradient hardly changes the outputs on clean samples, so it allows larger steps.
SHRINKAGE, PROJECTED_LEARNING_RATE = 0.03, 0.06


@np.errstate(all="ignore")  # The model can overflow. A NaN gain or loss leaves it unchanged.
def repair_model(
    probe: Probe, triggers: Sequence[FoundTrigger], combination: Combination, kept: Updates
) -> tuple[Combination, str]:
    """Return `combination` without a backdoor for `triggers`, and a note if it had one.

    A repair that raises the loss on `probe` beyond `compute_max_loss` is discarded. The note
    is `backdoor_repaired` only if the new gain is below `BACKDOOR_GAIN`.
    """
    notes = []
    for trigger in triggers:
        model = assemble_model(combination.layers, kept, combination.shares)[0]
        if not (gain := measure_gain(probe, model, trigger)) >= BACKDOOR_GAIN:
            continue
        code = "backdoor_found"
        if probe.compute_weight_gradients:
            repaired = _unlearn_trigger(probe, model, trigger, kept.layers)
            before, after = (probe.compute_losses(probe.load_model(m)) for m in (model, repaired))
            if after.mean() <= compute_max_loss(probe, float(before.mean())):
                layers = [repaired[layer].ravel() for layer in kept.layers]
                combination = replace(combination, layers=layers)
                if measure_gain(probe, repaired, trigger) < BACKDOOR_GAIN:
                    code = "backdoor_repaired"
        notes.append(
            f"{code} (target_class={trigger.target}, score={gain:.2f}, threshold={BACKDOOR_GAIN})"
        )
    return combination, "; ".join(notes)


def measure_gain(probe: Probe, model: list[Array], trigger: FoundTrigger) -> float:
    """Return the mean rise of the target's probability under `trigger`, on other classes."""
    assert isinstance(probe.inputs, np.ndarray)
    inputs = probe.inputs[probe.labels != trigger.target]
    inputs = inputs[:: max(len(inputs) // AUDIT_SAMPLE_COUNT, 1)]
    if not len(inputs):
        return 0.0
    network = probe.load_model(model)
    clean, stamped = (
        to_training_targets(probe, network(batch)[0])
        for batch in (inputs, trigger.stamp_inputs(inputs))
    )
    return float((stamped - clean)[:, trigger.target].mean())


def _unlearn_trigger(
    probe: Probe, model: list[Array], trigger: FoundTrigger, layers: Sequence[int]
) -> list[Array]:
    unlearning = Unlearning(probe, model, layers)
    for _ in range(MAX_STEP_COUNT // CHECK_INTERVAL):
        unlearning.train_steps(trigger.stamp_inputs, CHECK_INTERVAL)
        if measure_gain(probe, unlearning.model, trigger) < REPAIRED_GAIN:
            break
    return unlearning.model


class Unlearning:
    """Trains `layers` of a copy of `model` to give its clean predictions on stamped samples too.

    If `probe` gives the layers' inputs, only the directions that clean samples do not use change.
    """

    def __init__(self, probe: Probe, model: list[Array], layers: Sequence[int]) -> None:
        assert isinstance(probe.inputs, np.ndarray)
        order = np.random.default_rng(0).permutation(len(probe.labels))
        parts = np.array_split(order, -(-len(order) // BATCH_SIZE))
        batches, network = [probe.inputs[rows] for rows in parts], probe.load_model(model)
        targets = [np.tile(to_training_targets(probe, network(b)[0]), (2, 1)) for b in batches]
        self.model = list(model)
        self._probe, self._layers = probe, layers
        self._batches: Iterator[tuple[Array, Array]] = cycle(zip(batches, targets, strict=True))
        self._spectra = compute_input_spectra(probe, model)
        self._descent = GradientDescent(self.model)

    def train_steps(self, stamp_inputs: Callable[[Array], Array], step_count: int) -> None:
        """Update `self.model` on `step_count` batches, each with and without `stamp_inputs`."""
        assert self._probe.compute_weight_gradients is not None
        spectra = self._spectra
        for batch, target in islice(self._batches, step_count):
            inputs = np.concatenate([batch, stamp_inputs(batch)])
            gradients = self._probe.compute_weight_gradients(self.model, inputs, target)
            gradients = {layer: gradients[layer] for layer in self._layers if layer in gradients}
            if spectra:
                gradients = {
                    layer: spectra[layer]
                    .remove_used_directions(values, SHRINKAGE)
                    .reshape(values.shape)
                    for layer, values in gradients.items()
                    if layer in spectra
                }
            learning_rate = PROJECTED_LEARNING_RATE if spectra else LEARNING_RATE
            self._descent.apply_gradients(gradients, learning_rate)
