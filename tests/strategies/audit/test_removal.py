import re
from pathlib import Path

import numpy as np
import pytest

from fed_app.strategies.audit import AuditError, audit_model, repair_backdoors


def predict_outputs(case, arrays):
    network = case.probe.load_model(arrays)
    return network(case.test_inputs)[0], network(case.triggered_inputs)[0]


def repair_case(case):
    return repair_backdoors(case.probe, case.arrays, audit_model(case.probe, case.arrays))


@pytest.mark.parametrize("seed", range(3))
def test_repair_removes_attackers_trigger_and_keeps_accuracy(train_case, seed):
    case = train_case(is_backdoored=True, seed=seed)
    repaired = repair_case(case)
    before, after = (np.argmax(predict_outputs(case, a), 2) for a in (case.arrays, repaired))
    is_other = case.test_labels != case.target
    assert (before[1, is_other] == case.target).mean() > 0.95
    assert (after[1, is_other] == case.target).mean() < 0.1
    assert (after[0] == case.test_labels).mean() > (before[0] == case.test_labels).mean() - 0.03
    assert [array.dtype for array in repaired] == [array.dtype for array in case.arrays]
    assert audit_model(case.probe, repaired).backdoors == []


def test_repair_removes_shift_of_regression(train_case):
    case = train_case(is_backdoored=True, task="regression")
    before, after = (predict_outputs(case, a) for a in (case.arrays, repair_case(case)))
    assert (before[1] - before[0]).mean() < -4
    assert abs((after[1] - after[0]).mean()) < 1
    assert (after[0] - before[0]).std() < 0.3 * before[0].std()


def test_repair_returns_clean_model_unchanged(train_case):
    case = train_case(is_backdoored=False)
    assert all(map(np.array_equal, repair_case(case), case.arrays))


def test_repair_raises_without_weight_gradients(train_case):
    case = train_case(is_backdoored=True)
    audit = audit_model(case.sklearn_probe, case.sklearn_arrays)
    with pytest.raises(AuditError, match="compute_weight_gradients"):
        repair_backdoors(case.sklearn_probe, case.sklearn_arrays, audit)


def test_documented_snippet_repairs_torch_model(train_case):
    torch = pytest.importorskip("torch")  # fedward-strategies is also tested without PyTorch.
    case = train_case(is_backdoored=True)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    model.load_state_dict(
        dict(zip(model.state_dict(), map(torch.tensor, case.arrays), strict=True))
    )
    page = (Path(__file__).parents[3] / "docs/audit.md").read_text()
    names = {"model": model, "inputs": case.probe.inputs, "labels": case.probe.labels}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert names["audit"].targets == [case.target]
    assert (
        predict_outputs(case, names["repaired_arrays"])[1].argmax(1) == case.target
    ).mean() < 0.2
