import numpy as np
import pytest
import torch

from fed_app.attacks.optimized_trigger import PatchOptimizer
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.server.recorder import Recorder
from fed_app.simulation.component_checks import check_components
from fed_app.storage.checkpoints import recover_checkpoint
from fed_app.storage.run_directory import EVIDENCE_FILE, RunDirectory

SETTINGS = {
    "attack.trigger": "optimized",
    "attack.options": "steps = 3, unlearning_interval = 2",
    "defense.name": "fedavg",
}


@pytest.fixture
def claim_run(tiny_settings, tmp_path):
    scenario = to_scenario(tiny_settings | SETTINGS)
    return lambda name: RunDirectory.claim_for_scenario(scenario, tmp_path / name)


def test_patch_persists_and_is_optimized_once_per_round(claim_run, run_in_process, monkeypatch):
    patches, optimize_patch = [], PatchOptimizer.optimize_patch

    def record_patches(optimizer):
        patches.append((optimizer.get_initial_patch(), optimize_patch(optimizer)))
        return patches[-1][1]

    monkeypatch.setattr(PatchOptimizer, "optimize_patch", record_patches)
    run_in_process(directory := claim_run("run"))
    initial, final = map(torch.cat, zip(*patches, strict=True))
    assert len(patches) == 3 and (initial[0] == 0.5).all()
    assert torch.equal(initial[1:], final[:-1])
    assert (final - initial).abs().max() == pytest.approx(3 * 0.01, rel=1e-3)
    with np.load(directory.path / EVIDENCE_FILE) as evidence:
        np.testing.assert_array_equal(evidence["triggered"][0, :10], final[-1, :10])


def test_resumed_run_equals_uninterrupted_run(claim_run, run_in_process, read_results, monkeypatch):
    record_round = Recorder.record_round

    def interrupt_after_round(recorder, outcome):
        record_round(recorder, outcome)
        raise InterruptedError

    run_in_process(expected := claim_run("expected"))
    with monkeypatch.context() as patched:
        patched.setattr(Recorder, "record_round", interrupt_after_round)
        with pytest.raises(InterruptedError):
            run_in_process(resumed := claim_run("resumed"))
    run_in_process(resumed)
    assert read_results(resumed.path) == read_results(expected.path)
    assert recover_checkpoint(resumed).trigger_state == recover_checkpoint(expected).trigger_state


def test_unknown_option_is_rejected_before_run():
    check_components(to_scenario(SETTINGS))
    with pytest.raises(FedwardError, match="epochs"):
        check_components(to_scenario(SETTINGS | {"attack.options": "epochs = 3"}))
