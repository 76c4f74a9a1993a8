"""Confirmation of declared adversarial training, on linear models of three classes."""

from dataclasses import replace

import numpy as np
import pytest

from fed_app.strategies import CohortRule, Defense, Detection, Probe, Updates
from fed_app.strategies.cohorts import REFUTED_EARLIER, UNCONFIRMED
from fed_app.strategies.detectors import LayerADDetector
from fed_app.strategies.rules import MedianRule

# The class centers differ only in the first 90 of 300 features. Weights on the other 210 features
# increase input sensitivity but not accuracy.
CENTERS = np.pad(np.kron(np.eye(3), np.ones(30)), [(0, 0), (0, 210)])
LABELS = np.arange(120) % 3
INPUTS = (CENTERS[LABELS] * np.random.default_rng(0).random((120, 300))).astype("f")
ROBUST = 0.1 * CENTERS
NON_ROBUST = ROBUST + np.random.default_rng(1).normal(0, 0.1, (3, 300)) * ~CENTERS.any(axis=0)


def load_network(model):
    return lambda batch: (batch @ model[0].T, lambda gradient: gradient @ model[0])


def build_rule():
    probe = Probe(INPUTS, LABELS, load_network)
    return CohortRule(MedianRule(), probe, lambda metrics: metrics["adversarial"], seed=0)


def build_updates(*, robust, declared, length=1.0, class_biases=()):
    """Return the updates of ten clients.

    The first `robust` clients have robust models, and the first `declared` clients declare
    adversarial training.
    """
    # An offset shared by all classes changes the update's norm, but no prediction.
    shared = np.random.default_rng(2).normal(0, length, (10, 1, 300))
    shared = shared.repeat(3, axis=1)
    shared[: len(class_biases), 0, :90] += np.array(class_biases)[:, None]
    models = {
        str(i): [((ROBUST if i < robust else NON_ROBUST) + shared[i]).astype("f")]
        for i in range(10)
    }
    metrics = [{"adversarial": i < declared} for i in range(10)]
    return replace(Updates.of(models, [NON_ROBUST.astype("f")]), metrics=metrics)


def get_unconfirmed_rows(**options):
    reasons = build_rule().combine(build_updates(**options)).reasons
    return [row for row, reason in enumerate(reasons) if reason == UNCONFIRMED]


def run_rounds(rule, rounds, first_round=1):
    """Return each round's rows with a reason, for `rounds` of `Updates`."""
    return [
        np.flatnonzero(rule.combine(replace(updates, round=number)).reasons).tolist()
        for number, updates in enumerate(rounds, first_round)
    ]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_cohort_rule_confirms_true_declarations(count):
    assert get_unconfirmed_rows(robust=count, declared=count) == []


def test_cohort_rule_rejects_only_false_declaration():
    assert get_unconfirmed_rows(robust=3, declared=4) == [3]


def test_cohort_rule_rejects_cohort_below_minimum_size():
    assert get_unconfirmed_rows(robust=2, declared=4) == [0, 1, 2, 3]


def test_cohort_rule_rejects_boosted_updates():
    assert get_unconfirmed_rows(robust=4, declared=4, length=0.01) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "class_biases", [[0.08] * 5, [0.08] * 3 + [-0.12] * 2], ids=["all", "cancelled"]
)
def test_cohort_rule_rejects_class_biased_cohort(class_biases):
    assert get_unconfirmed_rows(robust=5, declared=5, class_biases=class_biases) == [0, 1, 2, 3, 4]


HONEST, ONE_FALSE = build_updates(robust=4, declared=4), build_updates(robust=3, declared=4)


@pytest.fixture
def rejected_rows(monkeypatch):
    """The rows that a stub of LayerAD rejects, so that tests do not depend on its fitted rule."""
    rows = []
    monkeypatch.setattr(
        LayerADDetector, "detect", lambda *_: Detection(1.0 - np.isin(np.arange(10), rows))
    )
    return rows


def test_rejection_by_detector_is_remembered(rejected_rows):
    rule = build_rule()
    rejected_rows.append(1)
    rule.combine(HONEST)
    rejected_rows.clear()
    assert run_rounds(rule, [HONEST] * 3, first_round=2) == [[1], [1], []]


@pytest.mark.parametrize(("failure_count", "check_count"), [(1, 2), (2, 4), (6, 8)])
def test_refuted_client_is_confirmed_after_passed_checks(rejected_rows, failure_count, check_count):
    rounds = [ONE_FALSE] * failure_count + [HONEST] * (check_count + 1)
    assert run_rounds(build_rule(), rounds) == [[3]] * (failure_count + check_count) + [[]]


def test_refuted_cohort_gains_nothing_from_one_passed_check(rejected_rows):
    rule = build_rule()
    rule.combine(build_updates(robust=4, declared=4, class_biases=[0.08] * 4))
    result = rule.combine(replace(HONEST, round=2))
    assert result.reasons[:4] == [f"{REFUTED_EARLIER} (remaining_checks=1)"] * 4
    np.testing.assert_array_equal(result.layers, MedianRule().combine(HONEST).layers)


def test_biased_members_do_not_penalize_other_members(rejected_rows):
    mixed = build_updates(robust=7, declared=7, class_biases=[0.08] * 4)
    assert run_rounds(build_rule(), [mixed] * 2) == [list(range(7)), [0, 1, 2, 3]]


def test_cohort_below_minimum_size_is_not_penalized(rejected_rows):
    rounds = [build_updates(robust=2, declared=4), build_updates(robust=2, declared=2)]
    assert run_rounds(build_rule(), rounds) == [[0, 1, 2, 3], []]


def test_rounds_without_declaration_keep_penalty(rejected_rows):
    rounds = [ONE_FALSE, *[build_updates(robust=3, declared=3)] * 3, HONEST]
    assert run_rounds(build_rule(), rounds) == [[3], [], [], [], [3]]


def test_repeated_calls_in_one_round_count_as_one_check(rejected_rows):
    rule = build_rule()
    for _ in range(3):
        rule.combine(ONE_FALSE)
    assert run_rounds(rule, [HONEST] * 3, first_round=2) == [[3], [3], []]


def test_saved_state_restores_penalties(rejected_rows, tmp_path):
    original, restored = Defense(rule=build_rule()), Defense(rule=build_rule())
    original(ONE_FALSE)
    np.savez(tmp_path / "state.npz", **original.state_dict())
    with np.load(tmp_path / "state.npz") as state:
        restored.load_state_dict(dict(state))
    assert run_rounds(restored.rule, [HONEST] * 3, first_round=2) == [[3], [3], []]


def test_state_without_penalties_loads(rejected_rows):
    defense = Defense(rule=build_rule())
    defense(ONE_FALSE)
    state = {"__type__": "CohortRule", "__version__": 1, "seed": np.uint8([0] * 15 + [7])}
    defense.load_state_dict({f"rule.{key}": np.array(value) for key, value in state.items()})
    assert defense.rule.seed == 7
    assert run_rounds(defense.rule, [HONEST]) == [[]]
