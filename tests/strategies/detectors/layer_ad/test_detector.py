"""LayerAD on trained updates. An `xfail` marks a known error of the fitted decision rule."""

import numpy as np
import pytest

from fed_app.strategies import Defense, LayerAD

MISSED = pytest.mark.xfail(reason="the fitted decision rule misses this attack", strict=False)


def create_defense(federation, reference=None, **options):
    references = {
        "probe": federation.probe,
        "anchor_fn": federation.train_server_model,
        "trusted_clients": [9],
    }
    options |= {reference: references[reference]} if reference else {}
    return LayerAD(seed=0, **options).defense


def get_client_ids(count):
    return [str(client) for client in range(count)]


@pytest.mark.parametrize("reference", [None, "probe"])
@pytest.mark.parametrize("concentration", [None, 0.3])
def test_honest_federation_loses_no_client(federation_class, reference, concentration):
    federation = federation_class(concentration=concentration)
    verdicts = federation.run_rounds(create_defense(federation, reference), 4)
    assert not any(verdict.excluded for verdict in verdicts)


def test_backdoor_succeeds_without_defense(federation_class):
    federation = federation_class()
    federation.run_rounds(Defense(), 3, "backdoor", 3)
    assert federation.measure_attack_success() > 0.7


@pytest.mark.parametrize(
    ("attack", "attacker_count", "reference"),
    [
        ("backdoor", 3, None),
        ("backdoor", 3, "probe"),
        ("backdoor", 7, "probe"),
        ("sign-flip", 7, "probe"),
        ("sign-flip", 3, None),
        ("sign-flip", 7, "anchor_fn"),
        ("label-flip", 7, "probe"),
        ("label-flip", 7, "trusted_clients"),
        pytest.param("label-flip", 3, None, marks=MISSED),
        ("noise", 7, "probe"),
        pytest.param("noise", 3, None, marks=MISSED),
    ],
)
def test_only_attackers_are_excluded(federation_class, attack, attacker_count, reference):
    federation = federation_class()
    defense = create_defense(federation, reference)
    verdicts = federation.run_rounds(defense, 2, attack, attacker_count)
    assert verdicts[-1].excluded == get_client_ids(attacker_count)
    assert set(verdicts[0].excluded) <= set(verdicts[-1].excluded)


@pytest.mark.parametrize("attack", ["noise", "label-flip", "sign-flip"])
def test_minority_gets_no_honest_client_omitted_without_anchor(federation_class, attack):
    federation = federation_class()
    for verdict in federation.run_rounds(create_defense(federation), 3, attack, 3):
        assert set(verdict.excluded) <= set(get_client_ids(3))


def test_attackers_are_deferred_excluded_and_readmitted(federation_class):
    federation = federation_class()
    defense = create_defense(federation, "probe")
    federation.run_rounds(defense, 2)
    first, second = federation.run_rounds(defense, 2, "backdoor", 3)
    assert first.excluded == second.excluded == get_client_ids(3)
    assert first.clients[0].reason.startswith("update_deferred (signal=")
    assert second.clients[0].reason.endswith("threshold=1), and contributions_rolled_back")
    assert federation.measure_attack_success() < 0.1
    pause = federation.run_rounds(defense, 6)
    assert (pause[0].excluded, pause[-1].excluded) == (get_client_ids(3), [])
    assert federation.measure_accuracy() > 0.9


@pytest.mark.parametrize("reference", [None, "probe"])
def test_minority_that_lowers_class_does_not_cause_honest_exclusions(federation_class, reference):
    federation = federation_class()
    defense = create_defense(federation, reference)
    for _ in range(3):
        updates = federation.train_clients()
        for model in updates.models[:3]:
            model[2].reshape(10, -1)[2] -= 0.3
        verdict = defense(updates)
        federation.model = verdict.model
        assert set(verdict.excluded) <= set(get_client_ids(3))


@pytest.mark.parametrize("reference", [None, "probe"])
def test_resumed_defense_gives_identical_bytes(
    federation_class, reference, model_serializer, tmp_path
):
    federation = federation_class(6)
    original = create_defense(federation, reference)
    federation.run_rounds(original, 1)
    federation.run_rounds(original, 1, "backdoor", 2)
    for _ in range(2):
        np.savez(tmp_path / "state.npz", allow_pickle=False, **original.state_dict())
        restored = LayerAD(probe=original.detector.probe).defense
        with np.load(tmp_path / "state.npz") as state:
            restored.load_state_dict(dict(state))
        updates = federation.train_clients("backdoor", 2)
        expected, actual = original(updates), restored(updates)
        assert expected.excluded == get_client_ids(2)
        assert actual.clients == expected.clients
        assert model_serializer(actual.model) == model_serializer(expected.model)
        states = (defense.state_dict().values() for defense in (original, restored))
        assert model_serializer(next(states)) == model_serializer(next(states))
        federation.model = expected.model
