from dataclasses import replace

import numpy as np
import pytest

from fed_app.strategies import Probe
from fed_app.strategies.audit import AuditError, audit_model


@pytest.mark.parametrize("seed", range(3))
def test_audit_finds_target_and_pixels_of_patch(train_case, seed):
    case = train_case(is_backdoored=True, seed=seed)
    audit = audit_model(case.probe, case.arrays, seed=seed)
    assert audit.targets == [case.target]
    finding = next(finding for finding in audit.backdoors if finding.kind == "sparse")
    assert finding.switched_share > 0.9 > 0.3 > finding.reference_share
    assert np.isin(case.trigger_pixels, np.flatnonzero(finding.pattern.scale == 0)).sum() >= 6


@pytest.mark.parametrize("seed", range(3))
def test_audit_accepts_clean_model(train_case, seed):
    case = train_case(is_backdoored=False, seed=seed)
    assert audit_model(case.probe, case.arrays, seed=seed).backdoors == []


@pytest.mark.parametrize("seed", range(3))
def test_audit_finds_direction_of_regression_backdoor(train_case, seed):
    case = train_case(is_backdoored=True, seed=seed, task="regression")
    assert audit_model(case.probe, case.arrays, seed=seed).targets == [case.target]


@pytest.mark.xfail(reason="A clean regression model can extrapolate as far as a backdoor shifts.")
def test_audit_accepts_clean_regression_models(train_case):
    for seed in range(3):
        case = train_case(is_backdoored=False, seed=seed, task="regression")
        assert audit_model(case.probe, case.arrays, seed=seed).backdoors == []


@pytest.mark.parametrize("is_backdoored", [False, True])
def test_audit_needs_only_input_gradients(train_case, is_backdoored):
    case = train_case(is_backdoored=is_backdoored)
    audit = audit_model(case.sklearn_probe, case.sklearn_arrays)
    assert audit.targets == [case.target] * is_backdoored


def test_audit_of_images_is_reproducible_and_leaves_model_unchanged(train_case):
    case = train_case(is_backdoored=True, shape=(1, 8, 8))
    original = [array.copy() for array in case.arrays]
    first, second = (audit_model(case.probe, case.arrays).candidates for _ in range(2))
    assert [finding.score for finding in first] == [finding.score for finding in second]
    assert {finding.kind for finding in first} == {"sparse", "periodic", "dense"}
    assert {finding.pattern.offset.shape for finding in first} == {(1, 8, 8)}
    assert all(map(np.array_equal, original, case.arrays))


def test_audit_finds_wave_that_no_sample_contains():
    rng = np.random.default_rng(0)
    prototypes = 0.3 + 0.4 * rng.random((3, 1, 16, 1)) * np.ones(16)
    labels = np.arange(300) % 3
    inputs = prototypes[labels] + 0.1 * rng.normal(size=(300, 1, 16, 1))
    wave = np.tile(np.sin(2 * np.pi * 5 * np.arange(16) / 16), 16)
    weights = (prototypes - prototypes.mean(axis=0)).reshape(3, -1)
    weights[1] += wave

    def load_linear(arrays):
        return lambda batch: (
            (batch.reshape(len(batch), -1) - 0.5) @ arrays[0].T,
            lambda gradient: (gradient @ arrays[0]).reshape(batch.shape),
        )

    audit = audit_model(Probe(inputs, labels, load_linear), [weights])
    finding = next(finding for finding in audit.backdoors if finding.kind == "periodic")
    assert audit.targets == [1]
    assert np.corrcoef(finding.pattern.offset.ravel(), wave)[0, 1] > 0.9


def test_audit_finds_target_that_samples_lack(train_case):
    case = train_case(is_backdoored=True)
    rows = case.probe.labels != case.target
    probe = replace(case.probe, inputs=case.probe.inputs[rows], labels=case.probe.labels[rows])
    assert audit_model(probe, case.arrays).targets == [case.target]


@pytest.mark.parametrize(
    ("select_changes", "message"),
    [
        (lambda probe: {"inputs": probe.inputs.astype(int)}, "token ids"),
        (lambda probe: {"inputs": {"pixels": probe.inputs}}, "one float array"),
        (lambda probe: {"inputs": probe.inputs[:99], "labels": probe.labels[:99]}, "not 99"),
        (lambda probe: {"labels": 0 * probe.labels}, "same label"),
        (lambda probe: {"inputs": 0 * probe.inputs}, "constant"),
        (lambda probe: {"load": lambda a: lambda x: probe.load(a)(x)[0]}, "input gradients"),
        (
            lambda probe: {
                "compute_weight_gradients": lambda a, *_: {2: np.ones_like(a[2]) * a[2]}
            },
            "reference model explains",
        ),
    ],
)
def test_audit_raises_for_unsuitable_probe(train_case, select_changes, message):
    case = train_case(is_backdoored=True)
    with pytest.raises(AuditError, match=message):
        audit_model(replace(case.probe, **select_changes(case.probe)), case.arrays)


@pytest.mark.parametrize(("factor", "message"), [(np.nan, "NaN"), (0, "constant")])
def test_audit_raises_for_degenerate_model(train_case, factor, message):
    case = train_case(is_backdoored=True)
    with pytest.raises(AuditError, match=message):
        audit_model(case.probe, [factor * case.arrays[0], *case.arrays[1:]])
