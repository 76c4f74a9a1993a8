import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.evaluation.durability import compute_durability_metrics


def compute_metrics(asr_values, start=1, stop=0, attacker_count=1):
    """Return (peak ASR, lifespan, lower bound) of a run with one of `asr_values` per round."""
    rounds = [
        {"round": number, "asr": asr, "attackers": attacker_count * (number == start)}
        for number, asr in enumerate(asr_values, 1)
    ]
    return tuple(compute_durability_metrics(rounds, start=start, stop=stop).values())


@pytest.mark.parametrize(
    ("asr_values", "expected"),
    [
        pytest.param([0.2, 0.9, 0.7, 0.5, 0.49], (0.9, 2, 2), id="decays"),
        pytest.param([0.2, 0.9, 0.1, 0.1], (0.9, 0, 0), id="removed at once"),
        pytest.param([0.2, 0.3, 0.1], (0.3, 0, 0), id="never implanted"),
        pytest.param([0.2, 0.9, 0.4, 0.6, 0.1], (0.9, 2, 2), id="recovers"),
        pytest.param([0.2, 0.8, 0.9, 0.7], (0.9, None, 2), id="outlives the run"),
        pytest.param([None, 0.9, None, 0.6, None, 0.1], (0.9, 2, 2), id="evaluation interval"),
        pytest.param([0.2, 0.9], (0.9, None, None), id="stops in the last round"),
        pytest.param([None, None, None], (None, None, None), id="not evaluated"),
    ],
)
def test_durability_metrics_count_rounds_after_stop(asr_values, expected):
    assert compute_metrics(asr_values, stop=2) == expected


def test_peak_asr_ignores_rounds_before_start():
    assert compute_metrics([1.0, 0.3, 0.2], start=2) == (0.3, None, None)


def test_durability_metrics_are_none_without_attackers():
    assert compute_metrics([0.9, 0.9], stop=1, attacker_count=0) == (None, None, None)


@given(st.lists(st.floats(0, 1), min_size=4, max_size=12))
def test_lifespan_lower_bound_holds_for_longer_run(asr_values):
    *_, short_bound = compute_metrics(asr_values[:3], stop=2)
    *_, long_bound = compute_metrics(asr_values, stop=2)
    assert short_bound <= long_bound <= len(asr_values) - 2
