"""Layer-wise poisoning of the backdoor-critical layers (Zhuang et al., ICLR 2024)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from fed_app.attacks.attack import Attack, AttackContext
from fed_app.attacks.backdoor import build_trigger_context, poison_job
from fed_app.attacks.options import check_number
from fed_app.attacks.reference import State, copy_state, load_state, train_reference
from fed_app.attacks.success import compute_attack_metrics, select_relabeled_samples
from fed_app.attacks.triggers import build_scenario_trigger
from fed_app.training.job import TrainFunction, TrainingJob

# Each layer costs up to two passes over the validation samples.
MAX_VALIDATION_SAMPLES = 128


@dataclass(frozen=True, kw_only=True)
class CriticalLayerAttack(Attack):
    """Sends its honest model, with poisoned layers that restore `threshold` × the poisoned ASR."""

    threshold: float = 0.8

    def __post_init__(self) -> None:
        check_number("threshold", self.threshold, 1)

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        trigger_context = build_trigger_context(context)
        trigger = build_scenario_trigger(trigger_context)
        clean, targets = select_relabeled_samples(trigger_context, job.inputs, job.labels)
        if not len(targets):
            # Without a sample to relabel, the poisoned model would learn no backdoor.
            return job
        rng = np.random.default_rng(context.derive_seed("validation"))
        indices = torch.from_numpy(rng.permutation(len(targets))[:MAX_VALIDATION_SAMPLES])
        validation = clean[indices], trigger(clean[indices], rng), targets[indices]

        def train_critical_layers(
            model: nn.Module, poisoned_job: TrainingJob, train: TrainFunction
        ) -> float | None:
            def compute_success_rate(state: State) -> float:
                load_state(model, state)
                return compute_attack_metrics(trigger_context, model, *validation)["asr"]

            honest = train_reference(model, job, train)
            train_loss = train(poisoned_job)
            load_state(model, self.merge_layers(honest, copy_state(model), compute_success_rate))
            return train_loss

        return replace(poison_job(job, trigger, trigger_context), procedure=train_critical_layers)

    def merge_layers(
        self, honest: State, poisoned: State, compute_success_rate: Callable[[State], float]
    ) -> State:
        """Return `honest` with layers of `poisoned`, first those whose removal costs most ASR."""
        layers: dict[str, list[str]] = {}
        for key in poisoned:
            layers.setdefault(key.rpartition(".")[0], []).append(key)
        required_rate = self.threshold * compute_success_rate(poisoned)

        def compute_rate_without(keys: list[str]) -> float:
            return compute_success_rate(poisoned | {key: honest[key] for key in keys})

        merged = dict(honest)
        for keys in sorted(layers.values(), key=compute_rate_without):
            merged |= {key: poisoned[key] for key in keys}
            if compute_success_rate(merged) >= required_rate:
                break
        return merged
