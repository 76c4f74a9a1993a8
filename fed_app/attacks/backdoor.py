"""The backdoor attack."""

from dataclasses import replace

from fed_app.attacks.attack import Attack, AttackContext
from fed_app.attacks.bar_patterns import Trigger
from fed_app.attacks.poisoning import Poisoning
from fed_app.attacks.triggers import TriggerContext, build_scenario_trigger
from fed_app.training.job import TrainingJob


class BackdoorAttack(Attack):
    """Adds the trigger to the fraction `attack.poison-rate` of the samples.

    `attack.label-mapping` relabels the triggered samples. In regression, `attack.shift` is added to
    their labels.
    """

    def transform_job(self, job: TrainingJob, context: AttackContext) -> TrainingJob:
        trigger_context = build_trigger_context(context)
        return poison_job(job, build_scenario_trigger(trigger_context), trigger_context)


def build_trigger_context(context: AttackContext) -> TriggerContext:
    """Return the trigger context of the attacker `context.rank`."""
    scenario, class_count = context.scenario, context.task.output_count
    member, group = divmod(context.rank, scenario.attack.groups)
    return TriggerContext(
        scenario.attack.get_group_target(group, class_count),
        group,
        scenario.seed,
        context.model,
        *context.task.to_tensors(context.pool),
        member,
        scenario,
        class_count=class_count,
        state=context.trigger_state,
    )


def poison_job(job: TrainingJob, trigger: Trigger, context: TriggerContext) -> TrainingJob:
    """Return `job` with `trigger` and the label mapping of `context` as its data transform."""
    poisoning = Poisoning(trigger, context.map_labels, context.scenario.attack.poison_rate)
    return replace(job, data_transform=poisoning)
