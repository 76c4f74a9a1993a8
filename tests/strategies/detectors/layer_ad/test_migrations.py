"""version-1.npz is the state of `LayerAD(probe=..., seed=5)` that commit c521d0d saved.

Its federation had six clients and three rounds. Clients 0 and 1 trained a backdoor in the last.
"""

from pathlib import Path

import numpy as np
import pytest

from fed_app.strategies import Defense, LayerAD


@pytest.fixture
def saved_state():
    with np.load(Path(__file__).with_name("version-1.npz")) as archive:
        return dict(archive)


def test_version_1_state_loads_whole(federation_class, saved_state):
    strategy = LayerAD(probe=federation_class(6).probe)
    strategy.load_state_dict(saved_state)
    state = strategy.state_dict()
    for name in "seed", "clients", "edges", "targets", "triggers", "evidence":
        np.testing.assert_array_equal(state[f"detector.{name}"], saved_state[f"detector.{name}"])
    assert state["detector.suspects"].tolist() == ["0", "1"]
    assert state["rollback.clients"].tolist() == ["2", "3", "4", "5"]
    assert state["rollback.totals"].shape == saved_state["rollback.steps"].shape


@pytest.mark.parametrize("trigger_count", [0, 1])
def test_version_1_exclusion_lasts_for_its_backoff_rounds(
    federation_class, saved_state, trigger_count
):
    federation = federation_class(6)
    federation.run_rounds(Defense(), 3)
    for name in "targets", "triggers", "evidence":
        saved_state[f"detector.{name}"] = saved_state[f"detector.{name}"][:trigger_count]
    strategy = LayerAD(probe=federation.probe)
    strategy.load_state_dict(saved_state)
    assert saved_state["detector.offenses"][:, 1].tolist() == [3, 3]
    verdicts = federation.run_rounds(strategy.defense, 5)
    assert [verdict.excluded for verdict in verdicts[:2]] == [["0", "1"]] * 2
    assert verdicts[0].clients[0].reason.startswith("earlier_exclusion (score=")
    assert verdicts[-1].excluded == []


def test_version_1_state_without_required_array_is_rejected(saved_state):
    del saved_state["detector.offenses"]
    with pytest.raises(ValueError, match="the saved detector lacks the array 'offenses'"):
        LayerAD().load_state_dict(saved_state)
