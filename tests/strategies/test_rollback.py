"""`Rollback`. The clients' updates do not depend on the global model."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.strategies import Defense, Detection, Detector, Probe, Updates
from fed_app.strategies.migrations import migrate_state
from fed_app.strategies.rollback import RETRY_COUNT, ROLLED_BACK, Rollback
from fed_app.strategies.rules import BoundedMeanRule
from fed_app.strategies.state import encode_state

CLIENTS = "abcdefgh"
MODEL = [np.zeros((4, 5), "f"), np.zeros(4, "f")]
# The loss is constant, so the loss guard accepts every correction.
CONSTANT_PROBE = Probe(np.zeros((2, 2)), np.arange(2), lambda _: lambda batch: batch)


class ScriptedDetector(Detector):
    """Omits each client from its round in `first_rounds`. Scores follow the alphabet."""

    def __init__(self, first_rounds, revokes=True):
        self.first_rounds, self.revokes = first_rounds, revokes

    def detect(self, updates):
        is_omitted = np.array(
            [updates.round >= self.first_rounds.get(c, 99) for c in updates.clients]
        )
        scores = np.array(list(map(CLIENTS.index, updates.clients))) / 10
        reasons = ["scripted" if omitted else "" for omitted in is_omitted]
        return Detection(1.0 - is_omitted, scores, reasons, revoked=is_omitted & self.revokes)


def create_defense(first_rounds, probe=CONSTANT_PROBE, **options):
    rule = BoundedMeanRule()
    rollback = Rollback(rule, probe=probe, **options)
    return Defense(ScriptedDetector(first_rounds), rule, rollback=rollback)


def run_rounds(defense, participants, seed=0, model=MODEL, first_round=1, boost=1.0):
    """Run one round for each string of client ids. `boost` scales the update of client a."""
    for round, clients in enumerate(participants, first_round):
        models = {}
        for client in clients:
            rng = np.random.default_rng([seed, round, ord(client)])
            scale = boost if client == "a" else 1
            models[client] = [(a + scale * rng.normal(size=a.shape)).astype("f") for a in model]
        weights = [10 + CLIENTS.index(client) for client in clients]
        verdict = defense(Updates.of(models, model, weights=weights, round=round))
        model = verdict.model
    return verdict


def flatten_model(verdict):
    return np.concatenate([array.ravel() for array in verdict.model])


def assert_exact_rollback(first_rounds, participants, **options):
    """Assert that the model equals that of a run that omits the clients from round 1."""
    actual = run_rounds(create_defense(first_rounds), participants, **options)
    expected = run_rounds(create_defense(dict.fromkeys(first_rounds, 1)), participants, **options)
    np.testing.assert_allclose(flatten_model(actual), flatten_model(expected), atol=3e-5)
    return actual


@given(
    seed=st.integers(0, 1000),
    excluded=st.sets(st.sampled_from(CLIENTS), min_size=1, max_size=7),
    round_count=st.integers(2, 4),
)
def test_rollback_is_exact_for_constant_weights(seed, excluded, round_count):
    first_rounds = dict.fromkeys(excluded, round_count)
    verdict = assert_exact_rollback(first_rounds, [CLIENTS] * round_count, seed=seed)
    assert verdict.exclusions == {f"scripted, and {ROLLED_BACK}": sorted(excluded)}


@pytest.mark.parametrize("boost", [0.1, 1000])
def test_rollback_is_exact_for_clipped_update(boost):
    assert_exact_rollback({"a": 2}, [CLIENTS] * 2, boost=boost)


def test_rollback_is_exact_under_partial_participation():
    assert_exact_rollback({"a": 5}, ["abc", "defg", "abc", "bh", "adh"])


def test_rollback_is_exact_for_sequential_exclusions_of_one_round():
    assert_exact_rollback({"a": 2, "b": 3, "c": 4}, [CLIENTS, "ade", "bde", "cde"])


def test_rollback_approximates_sequential_exclusions_with_changing_weights():
    first_rounds, participants = {"a": 3, "b": 5}, [CLIENTS] * 6
    actual, expected, unrevoked = (
        flatten_model(run_rounds(defense, participants))
        for defense in (
            create_defense(first_rounds),
            create_defense({"a": 1, "b": 1}),
            create_defense(first_rounds, max_bytes=0),
        )
    )
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(unrevoked - expected)


def test_rollback_ignores_deferred_update():
    defense = create_defense({"a": 2})
    defense.detector.revokes = False
    actual = run_rounds(defense, [CLIENTS] * 2)
    expected = run_rounds(Defense(ScriptedDetector({"a": 2}), BoundedMeanRule()), [CLIENTS] * 2)
    assert actual.exclusions == {"scripted": ["a"]}
    np.testing.assert_array_equal(flatten_model(actual), flatten_model(expected))


@pytest.mark.parametrize(
    ("max_bytes", "expected"),
    [(0, ""), (95, ""), (3 * 96, "fgh"), (400.0, "efgh"), (np.inf, CLIENTS)],
)
def test_rollback_stores_highest_scores_within_max_bytes(max_bytes, expected):
    defense = create_defense({"a": 3, "h": 3}, max_bytes=max_bytes)
    model = run_rounds(defense, [CLIENTS] * 2).model
    assert "".join(sorted(defense.state_dict().get("rollback.clients", ""))) == expected
    verdict = run_rounds(defense, [CLIENTS], model=model, first_round=3)
    rolled_back = {record.client for record in verdict.clients if ROLLED_BACK in record.reason}
    assert rolled_back == {"a", "h"} & set(expected)


def test_rollback_retains_at_most_max_bytes():
    model = [np.zeros(50_000, "f")]
    defense = create_defense({}, max_bytes=2 * model[0].nbytes)
    tracemalloc.start()
    run_rounds(defense, [CLIENTS] * 2, model=model)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 2.5 * model[0].nbytes


@pytest.mark.parametrize("max_bytes", [-1, np.nan])
def test_rollback_rejects_invalid_max_bytes(max_bytes):
    with pytest.raises(ValueError, match="max_history_bytes must be at least 0"):
        Rollback(BoundedMeanRule(), max_bytes=max_bytes)


@pytest.fixture
def unfiltered_rollback(monkeypatch):
    """Skip `remove_trained_directions`, since the random updates use every direction."""
    monkeypatch.setattr(
        "fed_app.strategies.rollback.remove_trained_directions", lambda correction, _: correction
    )


@pytest.mark.usefixtures("unfiltered_rollback")
@pytest.mark.parametrize("saved_round_count", [3, 4])
def test_rollback_resumes_with_identical_bytes(tmp_path, saved_round_count):
    original, restored = (create_defense(dict.fromkeys("abcdef", 4), None) for _ in range(2))
    model = run_rounds(original, [CLIENTS] * saved_round_count).model
    np.savez(tmp_path / "state.npz", allow_pickle=False, **original.state_dict())
    with np.load(tmp_path / "state.npz") as state:
        assert bool(state["rollback.pending"].size) == (saved_round_count == 4)
        restored.load_state_dict(dict(state))
    expected, actual = (
        flatten_model(run_rounds(defense, [CLIENTS] * 2, 0, model, saved_round_count + 1))
        for defense in (original, restored)
    )
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.usefixtures("unfiltered_rollback")
def test_rollback_without_probe_applies_large_correction_over_several_rounds():
    participants = [CLIENTS] * (4 + RETRY_COUNT)
    actual, expected = (
        flatten_model(
            run_rounds(create_defense(dict.fromkeys("abcdef", round), None), participants)
        )
        for round in (4, 1)
    )
    np.testing.assert_allclose(actual, expected, atol=3e-5)


def test_rollback_without_probe_keeps_weights_of_trained_inputs():
    """Client a changes inputs 0 and 1. The others train on input 0 alone, and undo a's change."""
    defense, model = create_defense({"a": 3}, None), [np.zeros((1, 100), "f")]
    for round, step in enumerate([0, -1, 0], 1):
        updates = np.zeros((3, 1, 100), "f")
        updates[0, 0, :2] = 3 * (round == 1)
        updates[1:, 0, 0] = step + 5, step - 5
        models = {client: [model[0] + u] for client, u in zip("abc", updates, strict=True)}
        model = defense(Updates.of(models, model, round=round)).model
        if round == 2:
            trained_weight = model[0][0, 0]
            assert model[0][0, 1] == pytest.approx(1)
    np.testing.assert_allclose(model[0][0, :2], [trained_weight, 0], atol=0.03)


@pytest.mark.parametrize(("always_clip", "expected"), [(False, 0), (True, 0.99)])
def test_always_clip_limits_rollback_to_median_norm(always_clip, expected):
    defense, model = create_defense({"a": 2}, always_clip=always_clip), [np.zeros(2, "f")]
    for round, steps in enumerate([[(3, 0), (0, 3), (0, -3)], [(0, 0), (0, 0.01), (0, -0.01)]], 1):
        models = {c: [model[0] + np.float32(step)] for c, step in zip("abc", steps, strict=True)}
        model = defense(Updates.of(models, model, round=round)).model
    assert model[0][0] == pytest.approx(expected, abs=1e-6)


def test_rollback_discards_rejected_correction_after_retries(monkeypatch):
    calls = []
    monkeypatch.setattr("fed_app.strategies.rollback.limit_correction", lambda *_: calls.append(1))
    run_rounds(create_defense({"a": 2}), [CLIENTS] * (4 + RETRY_COUNT))
    assert len(calls) == 1 + RETRY_COUNT


def test_rollback_skips_model_of_different_size():
    defense = create_defense({"a": 2})
    run_rounds(defense, [CLIENTS])
    verdict = run_rounds(defense, [CLIENTS], model=[np.zeros(3, "f")], first_round=2)
    assert verdict.exclusions == {"scripted": ["a"]}


def test_finish_deletes_contributions():
    defense = create_defense({})
    run_rounds(defense, [CLIENTS])
    defense.finish()
    assert defense.rollback.state_dict() == {}


def test_version_1_group_sum_is_rolled_back():
    defense, steps = create_defense({"a": 2, "b": 2}), np.array([[3.0], [1.0]], "f")
    arrays = {"clients": np.array(list("abcd")), "parts": np.array([0, 0, 1, 1])}
    arrays |= {"shares": np.array([0.5, 0.5]), "steps": steps}
    state = encode_state("rollback", defense.rollback, arrays, version=1)
    defense.load_state_dict(migrate_state(state, defense.components))
    model = [steps.sum(axis=0)]
    models = {"a": [model[0] + 1], "b": model, "c": model, "d": model}
    assert defense(Updates.of(models, model, round=2)).model[0] == pytest.approx(1 / 0.5)


@pytest.mark.parametrize("boost", [1, 100])
@pytest.mark.parametrize("is_blocked", [False, True])
def test_rollback_is_exact_after_monitor_mode(boost, is_blocked):
    defense = create_defense({"a": 1})
    defense.mode = "monitor"
    model = run_rounds(defense, [CLIENTS] * 3, boost=boost).model
    defense.mode, defense.blocked_clients = "enforce", frozenset("a" * is_blocked)
    actual = run_rounds(defense, [CLIENTS[is_blocked:]], model=model, first_round=4)
    expected = run_rounds(create_defense({"a": 1}), [CLIENTS] * 4)
    np.testing.assert_allclose(flatten_model(actual), flatten_model(expected), atol=1e-4)
    assert (actual.note == f"{ROLLED_BACK} (blocked_clients=a)") == is_blocked
