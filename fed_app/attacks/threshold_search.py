"""An adaptive backdoor that a local copy of LayerAD scales to just below its threshold."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fed_app.attacks.imitation import HonestReference
from fed_app.attacks.mimicry import MimicryAttack
from fed_app.attacks.reference import load_state
from fed_app.probing import torch_probe
from fed_app.strategies.arrays import Array
from fed_app.strategies.detectors.layer_ad.config import CONFIG
from fed_app.strategies.detectors.layer_ad.decision_rule import load_decision_rule
from fed_app.strategies.detectors.layer_ad.detector import DEFAULT_FALSE_POSITIVE_RATE
from fed_app.strategies.detectors.layer_ad.measurement import SignalSet
from fed_app.strategies.updates import Updates
from fed_app.training.job import TrainFunction

# The local round. With two attackers, it shows the signals of collusion too.
CLIENT_COUNT, ATTACKER_COUNT = 5, 2
PROBE_SAMPLE_COUNT, BISECTION_STEP_COUNT = 200, 3


def find_largest_scale(is_accepted: Callable[[float], bool], maximum: float) -> float:
    """Return the largest accepted scale of a bisection from 0 to `maximum`, or 0 if none is."""
    low, high = 0.0, maximum
    for _ in range(BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        low, high = (middle, high) if is_accepted(middle) else (low, middle)
    return low


@dataclass(frozen=True, kw_only=True)
class ThresholdSearchAttack(MimicryAttack):
    """Sends Δₕ + s (Δ − Δₕ), for the largest s < `max_scale` at which LayerAD gains no evidence.

    Δ is the update of `MimicryAttack`. The local log-likelihood ratio must stay `margin` below the
    drift of a side's mean, since the server has other samples and sees other clients.
    """

    max_scale: float = 2.0
    margin: float = 1.5

    def finalize_update(self, reference: HonestReference, train: TrainFunction) -> None:
        context, view, job = reference.context, reference.view, reference.job
        direction = view.get_update() - reference.update
        buffers = {name: tensor.clone() for name, tensor in context.model.named_buffers()}
        pool, shard = context.task.to_tensors(context.pool), (job.inputs, job.labels)
        samples = [torch.cat([first, rest.cpu()]) for first, rest in zip(pool, shard, strict=True)]
        updates = [reference.update]
        updates += [_train_peer(reference, train, *samples) for _ in range(CLIENT_COUNT - 1)]
        load_state(context.model, buffers)
        inputs, labels = (part[:PROBE_SAMPLE_COUNT] for part in samples)
        names, task = context.task.get_array_names(context.model), context.scenario.task
        probe = torch_probe(context.model, inputs, labels, array_names=names, task=task)
        rule = load_decision_rule(has_samples=True)
        rate = CONFIG.side_rate_factor * DEFAULT_FALSE_POSITIVE_RATE
        threshold = rule.get_drift(rate) - self.margin

        def build_arrays(update: Tensor) -> list[Array]:
            view.set_update(update)
            return context.task.get_arrays(context.model)

        def is_accepted(scale: float) -> bool:
            models = {
                str(index): build_arrays(update + (index < ATTACKER_COUNT) * scale * direction)
                for index, update in enumerate(updates)
            }
            local_round = Updates.of(models, build_arrays(torch.zeros_like(direction)))
            signals = SignalSet(
                probe=probe, anchor_fn=None, output_layer=None, max_clients=CLIENT_COUNT
            )
            rng = np.random.default_rng(context.derive_seed("local detector"))
            features = rule.compute_features(signals.measure_round(local_round, (), rng))
            ratios = rule.compute_ratios(features)
            return bool(ratios[0] <= max(threshold, ratios[ATTACKER_COUNT:].min()))

        scale = find_largest_scale(is_accepted, self.max_scale)
        view.set_update(reference.update + scale * direction)


def _train_peer(
    reference: HonestReference, train: TrainFunction, inputs: Tensor, labels: Tensor
) -> Tensor:
    """Return the update of honest training on a shard-sized subset of `inputs`."""
    job, rng = reference.job, reference.rng
    rows = torch.from_numpy(rng.permutation(len(labels))[: len(job.labels)])
    reference.view.set_update(torch.zeros_like(reference.update))
    train(replace(job, inputs=inputs[rows], labels=labels[rows], seed=int(rng.integers(2**31))))
    return reference.view.get_update()
