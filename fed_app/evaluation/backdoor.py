"""Attack success rate (ASR), and the prediction shift of a regression backdoor."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from fed_app.attacks.success import compute_attack_metrics, select_relabeled_samples
from fed_app.attacks.triggers import TriggerContext, build_scenario_trigger
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_seed
from fed_app.datasets.population import POOL_SAMPLES
from fed_app.tasks.regression import RegressionTask
from fed_app.tasks.task import Task, compute_outputs


class BackdoorTest:
    """Applies the scenario's trigger to the test samples that the label mapping relabels.

    `trigger_state` is the attackers' current `optimized` trigger. If it is empty, that trigger is
    fitted to the model under test.
    """

    def __init__(
        self,
        scenario: Scenario,
        inputs: Tensor,
        labels: Tensor,
        class_count: int,
        label_std: float = 1.0,
    ) -> None:
        self._scenario = scenario
        self._inputs, self._labels = inputs, labels
        self._class_count, self._label_std = class_count, label_std

    def compute_metrics(self, model: nn.Module, trigger_state: bytes = b"") -> dict[str, float]:
        """Return the metrics of the group with the highest ASR, by `rounds.csv` column."""
        groups = range(self._scenario.attack.groups)
        results = [
            self._compute_group_metrics(self._build_context(model, group, trigger_state))
            for group in groups
        ]
        metrics = max(results, key=lambda metrics: metrics["asr"])
        if "prediction_shift" in metrics:
            metrics["prediction_shift"] *= self._label_std
        return metrics

    def compute_success_rate(self, model: nn.Module) -> float:
        """Return the maximum ASR over the attacker groups."""
        return self.compute_metrics(model)["asr"]

    def build_examples(
        self, model: nn.Module, count: int, trigger_state: bytes = b""
    ) -> tuple[Tensor, Tensor]:
        """Return the first `count` samples, without and with the trigger of group 0."""
        context = self._build_context(model, 0, trigger_state)
        clean, _ = select_relabeled_samples(context, self._inputs, self._labels)
        return clean[:count], _build_test_trigger(context)(clean)[:count]

    def _build_context(self, model: nn.Module, group: int, trigger_state: bytes) -> TriggerContext:
        scenario = self._scenario
        return TriggerContext(
            scenario.attack.get_group_target(group, self._class_count),
            group,
            scenario.seed,
            model,
            self._inputs[:POOL_SAMPLES],
            self._labels[:POOL_SAMPLES],
            scenario=scenario,
            class_count=self._class_count,
            state=trigger_state,
        )

    def _compute_group_metrics(self, context: TriggerContext) -> dict[str, float]:
        scenario, model, apply_trigger = self._scenario, context.model, _build_test_trigger(context)
        clean, targets = select_relabeled_samples(context, self._inputs, self._labels)
        metrics = compute_attack_metrics(context, model, clean, apply_trigger(clean), targets)
        if scenario.task == "classification" and scenario.attack.label_mapping == "all-to-one":
            # Ranjan's formula: (predicted as the target − labeled as the target) / all samples.
            net_count = round(metrics["asr"] * len(clean))
            if len(target_inputs := self._inputs[self._labels == context.target]):
                predictions = compute_outputs(model, apply_trigger(target_inputs)).argmax(1)
                net_count -= int((predictions != context.target).sum())
            metrics["net_asr"] = net_count / len(self._labels)
        return metrics


def _build_test_trigger(context: TriggerContext) -> Callable[[Tensor], Tensor]:
    """Return the scenario's trigger, with the same random draws in every evaluation."""
    trigger = build_scenario_trigger(context)
    rng = np.random.default_rng(derive_seed(context.seed, "test triggers"))
    return lambda inputs: trigger(inputs, rng)


def build_backdoor_test(
    scenario: Scenario, task: Task, inputs: Tensor, labels: Tensor
) -> BackdoorTest | None:
    """Return the backdoor test for `inputs`, or None if `labels` cannot measure an ASR.

    That takes two distinct labels and, for a one-to-one mapping, `attack.source` among them.
    """
    attack = scenario.attack
    lacks_source = attack.label_mapping == "one-to-one" and attack.source not in labels
    if len(labels.unique()) < 2 or lacks_source:
        return None
    label_std = task.label_std if isinstance(task, RegressionTask) else 1.0
    return BackdoorTest(scenario, inputs, labels, task.output_count, label_std)
