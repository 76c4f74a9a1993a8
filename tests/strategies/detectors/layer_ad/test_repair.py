"""The audit and the repair of a global model that has learned a backdoor."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from fed_app.strategies import Defense, Detection, Detector, Probe, Updates
from fed_app.strategies.detectors.detector import FoundTrigger
from fed_app.strategies.repair import measure_gain

TRIGGER = FoundTrigger(2, np.isin(np.arange(64), [0, 8, 16, 24]), np.ones(64, "f"))


class TriggerReporter(Detector):
    """Accepts every client, and reports `trigger`."""

    def __init__(self, probe, trigger=TRIGGER):
        self.probe, self.trigger = probe, trigger

    def detect(self, updates):
        return Detection(np.ones(len(updates)), triggers=[self.trigger])


def run_audited_round(federation, probe, attacker_count):
    """Train three rounds. Return the fourth round's verdicts without and with the repair."""
    federation.run_rounds(Defense(), 3, "backdoor", attacker_count)
    updates = federation.train_clients("backdoor", attacker_count)
    return [Defense(TriggerReporter(probe), repair=repair)(updates) for repair in (False, True)]


def test_repair_removes_backdoor_from_linear_model():
    # Class c has its own four features. The trigger's features are 0 in every sample.
    labels = np.arange(90) % 3
    centers = np.zeros((3, 64), "f")
    centers[:, 40:52] = np.repeat(np.eye(3), 4, axis=1)
    inputs, weights = centers[labels], centers.copy()
    weights[2, TRIGGER.mask], trigger = 0.2, replace(TRIGGER, values=4 * TRIGGER.values)

    def compute_gradients(model, batch, targets):
        return {0: (softmax(batch @ model[0].T, axis=1) - targets).T @ batch / len(batch)}

    probe = Probe(
        inputs, labels, lambda m: lambda x: x @ m[0].T, compute_weight_gradients=compute_gradients
    )
    defense = Defense(TriggerReporter(probe, trigger), repair=True)
    verdict = defense(Updates.of({"0": [weights]}, [centers]))
    assert verdict.note.startswith("backdoor_repaired (target_class=2, score=0.29")
    assert measure_gain(probe, verdict.model, trigger) < 0.02
    assert ((inputs @ verdict.model[0].T).argmax(axis=1) == labels).all()


def test_repair_removes_backdoor_from_trained_mlp(federation_class):
    federation, results = federation_class(4), []
    for verdict in run_audited_round(federation, federation.probe, 1):
        federation.model = verdict.model
        results.append((federation.measure_attack_success(), federation.measure_accuracy()))
    (success, accuracy), (repaired_success, repaired_accuracy) = results
    assert success > 0.7
    assert repaired_success < 0.2
    assert repaired_accuracy > accuracy - 0.02
    assert verdict.note.startswith("backdoor_repaired (target_class=2, score=")
    assert all(array.dtype == np.float32 for array in verdict.model)


def compute_harmful_gradients(model, *_):
    return {2: 1e3 * model[2]}


def compute_nan_gradients(model, *_):
    return {3: np.full(10, np.nan, "f")}


@pytest.mark.parametrize("gradient_fn", [None, compute_harmful_gradients, compute_nan_gradients])
def test_audit_only_reports_backdoor_without_safe_repair(
    federation_class, model_serializer, gradient_fn
):
    federation = federation_class(4)
    probe = replace(federation.probe, compute_weight_gradients=gradient_fn)
    plain, audited = run_audited_round(federation, probe, 1)
    assert audited.note.startswith("backdoor_found (target_class=2, score=")
    assert audited.note.endswith("threshold=0.1)")
    assert model_serializer(audited.model) == model_serializer(plain.model)


def test_audit_does_not_report_ineffective_repair_as_repaired(federation_class):
    federation = federation_class(4)
    probe = replace(federation.probe, compute_weight_gradients=lambda model, *_: {3: 0 * model[3]})
    assert run_audited_round(federation, probe, 1)[1].note.startswith("backdoor_found")


def test_audit_leaves_clean_model_unchanged(federation_class, model_serializer):
    federation = federation_class(4)
    plain, audited = run_audited_round(federation, federation.probe, 0)
    assert audited.note == ""
    assert model_serializer(audited.model) == model_serializer(plain.model)
