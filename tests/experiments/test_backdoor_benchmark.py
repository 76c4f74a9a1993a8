"""The benchmark's cases are valid, and the decision rule is fitted without the held-out ones."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from fed_app.config.settings import to_scenario
from fed_app.strategies.detectors.layer_ad.decision_rule import RULE_FILE

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2])
    cases, families, sweeps, tasks, tuning_cases = (
        import_module(f"experiments.backdoor_benchmark.{name}")
        for name in ("cases", "families", "sweeps", "tasks", "tuning_cases")
    )


@pytest.fixture(scope="module")
def all_tuning_cases():
    return list(map(tuning_cases.draw_tuning_case, range(tuning_cases.CASE_COUNT)))


@pytest.mark.parametrize("suite", cases.SUITES)
def test_plan_runs_gives_valid_scenario_for_each_case(suite):
    runs = list(sweeps.plan_runs(suite, sweeps.MAIN_DEFENSES, [1]))
    assert len({run.case.name for run in runs}) == len(cases.SUITES[suite])
    for run in runs:
        scenario = to_scenario(run.settings)
        assert scenario.defense.name == run.defense
        assert scenario.has_attackers_by(scenario.rounds) == bool(run.case.family), run.case.name


def test_draw_tuning_case_gives_valid_recorded_scenario(all_tuning_cases):
    for case in all_tuning_cases[:: len(all_tuning_cases) // 50]:
        scenario = to_scenario(case.settings)
        assert scenario.record_rounds
        assert scenario.seed > max(sweeps.SEEDS)


def test_draw_tuning_case_avoids_held_out_tasks_and_families(all_tuning_cases):
    assert tasks.TASKS.keys() > tasks.HELD_OUT_TASKS
    assert families.FAMILIES.keys() > families.HELD_OUT_FAMILIES
    assert not {case.task for case in all_tuning_cases} & tasks.HELD_OUT_TASKS
    assert not {case.family for case in all_tuning_cases} & families.HELD_OUT_FAMILIES


def test_decision_rule_origin_names_no_held_out_task_or_family():
    origin = json.loads(RULE_FILE.read_bytes())["origin"]
    assert origin["tasks"] and origin["families"]
    assert set(origin["tasks"]) <= {"synthetic", *tasks.TASKS} - tasks.HELD_OUT_TASKS
    assert set(origin["families"]) <= families.FAMILIES.keys() - families.HELD_OUT_FAMILIES
