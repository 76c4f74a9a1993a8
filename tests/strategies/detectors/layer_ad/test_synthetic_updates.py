"""LayerAD without server samples, on heavy-tailed random updates."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fed_app.strategies import Updates
from fed_app.strategies.detectors import LayerADDetector

MODEL = [np.zeros(shape, "f") for shape in [(30, 40), (6, 30), (6,)]]
SIZE = sum(array.size for array in MODEL)
TARGET_CLASS_ROW = slice(1200 + 2 * 30, 1200 + 3 * 30)


def generate_updates(seed=0, client_count=20):
    """Return honest flat updates, and a direction for an attack."""
    rng = np.random.default_rng(seed)
    scale = rng.lognormal(0, 0.6, SIZE) / 1.4
    scale[1200:1380] = np.tile(scale[1200:1230], 6)  # All classes have the same input features.
    shared, attack = rng.normal(size=(2, SIZE)) * scale
    return shared + rng.normal(size=(client_count, SIZE)) * scale, attack


def run_detector(rows, **options):
    models = {str(i): np.split(row.astype("f"), [1200, 1380]) for i, row in enumerate(rows)}
    return LayerADDetector(seed=0, **options).detect(Updates.of(models, MODEL))


@given(seed=st.integers(0, 10_000), client_count=st.integers(1, 40))
def test_honest_clients_are_accepted(seed, client_count):
    assert run_detector(generate_updates(seed, client_count)[0]).trust.all()


@settings(phases=[Phase.generate])
@given(
    seed=st.integers(0, 10_000),
    attacker_count=st.integers(2, 9),
    honest_factor=st.sampled_from([-1, 0, 0.3, 1]),
    attack_factor=st.sampled_from([0, 1, 3]),
    noise_factor=st.sampled_from([0, 1, 3]),
    scale=st.sampled_from([0.1, 0.5, 1, 5]),
)
def test_minority_does_not_cause_honest_exclusions(
    seed, attacker_count, honest_factor, attack_factor, noise_factor, scale
):
    rows, attack = generate_updates(seed)
    noise = np.random.default_rng(seed + 1).normal(size=(attacker_count, SIZE))
    offsets = attack_factor * attack + noise_factor * noise
    rows[:attacker_count] = scale * (honest_factor * rows[:attacker_count] + offsets)
    assert run_detector(rows).trust[attacker_count:].all()


def test_group_that_raises_one_class_is_deferred_only_as_minority():
    detections = []
    for attacker_count in 6, 15:
        rows, attack = generate_updates()
        rows[:attacker_count] += attack
        rows[:attacker_count, TARGET_CLASS_ROW] += 8
        detections.append(run_detector(rows))
    minority, majority = detections
    assert minority.trust.tolist() == [0] * 6 + [1] * 14
    assert minority.reasons[0].startswith("update_deferred (signal=class_bias, score=")
    assert majority.trust.all()
    assert majority.note.startswith("unresolved_split (clients=15 16 17 18 19, ")


def test_majority_that_restores_lowered_class_is_accepted():
    rows, attack = generate_updates()
    rows[:6] += attack
    rows[:6, TARGET_CLASS_ROW] -= 6
    rows[6:, TARGET_CLASS_ROW] += 3
    assert run_detector(rows).trust[6:].all()


@pytest.mark.parametrize("option", ["anchor_fn", "trusted_clients"])
def test_anchor_identifies_honest_minority(option):
    rows, attack = generate_updates()
    parts = np.split(rows.mean(axis=0).astype("f"), [1200, 1380])
    anchor = [part.reshape(array.shape) for part, array in zip(parts, MODEL, strict=True)]
    rows[:16] += 2 * attack + 2 * np.random.default_rng(1).normal(size=(16, SIZE))
    value = {"anchor_fn": lambda *_: anchor, "trusted_clients": [19]}[option]
    assert run_detector(rows, **{option: value}).trust.tolist() == [0] * 16 + [1] * 4


@pytest.mark.parametrize("cluster_size", [3, 14])
def test_note_names_smaller_side_of_unresolved_split(cluster_size):
    rows, attack = generate_updates()
    assert run_detector(rows).note == ""
    rows[:cluster_size] += 1.5 * attack
    detection = run_detector(rows)
    members = "0 1 2" if cluster_size == 3 else "14 15 16 17 18 19"
    assert detection.trust.all()
    assert detection.note.startswith(f"unresolved_split (clients={members}, significance=")
    assert [str(row) for row, reason in enumerate(detection.reasons) if reason] == members.split()


def test_note_reports_too_few_replies():
    assert "too few replies" in run_detector(generate_updates(client_count=3)[0]).note
