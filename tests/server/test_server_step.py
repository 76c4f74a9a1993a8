import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays

from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.server.defenses import check_defense
from fed_app.server.server_step import ServerStep
from fed_app.strategies import Defense, Detection, Detector, Probe, Updates
from fed_app.strategies.layout import Layout
from fed_app.strategies.rollback import Rollback
from fed_app.strategies.rules import BoundedMeanRule

NAMES = ["weight", "bn.running_mean", "bn.running_var", "bn.num_batches_tracked"]
PREVIOUS = [np.float32([1, 2]), np.float32([0]), np.float32([1]), np.int64(0)]
AGGREGATE = [np.float32([2, 0]), np.float32([3]), np.float32([0.25]), np.int64(7)]


@pytest.mark.parametrize(("learning_rate", "expected_weight"), [(0.5, [1.5, 1]), (3.0, [4, -4])])
def test_server_step_scales_weights_and_keeps_aggregated_buffers(learning_rate, expected_weight):
    parameters = ServerStep(learning_rate, PREVIOUS, NAMES).apply_aggregate(
        ndarrays_to_parameters(PREVIOUS), ndarrays_to_parameters(AGGREGATE)
    )
    expected_arrays = [np.float32(expected_weight), *AGGREGATE[1:]]
    for array, expected in zip(parameters_to_ndarrays(parameters), expected_arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


def test_server_step_with_rate_1_returns_aggregate():
    previous, aggregate = map(ndarrays_to_parameters, (PREVIOUS, AGGREGATE))
    assert ServerStep(1.0, PREVIOUS, NAMES).apply_aggregate(previous, aggregate) is aggregate


def test_server_step_without_aggregate_returns_previous_model():
    previous = ndarrays_to_parameters(PREVIOUS)
    assert ServerStep(2.0, PREVIOUS, NAMES).apply_aggregate(previous, None) is previous


def test_check_defense_rejects_server_lr_with_server_optimizer():
    settings = {"defense.name": "flwr.server.strategy:FedAdam", "server-lr": 0.5}
    with pytest.raises(FedwardError, match="server-lr must be 1"):
        check_defense(to_scenario(settings))


class ExcludeInRound2(Detector):
    def detect(self, updates):
        return Detection.excluding([False, False, updates.round == 2], "excluded by the test")


@pytest.mark.parametrize("learning_rate", [0.25, 2.0])
def test_server_step_with_rollback_removes_whole_scaled_update(learning_rate):
    rule, arrays = BoundedMeanRule(), [np.zeros(3)]
    # The probe's loss is constant, so the whole correction is applied.
    probe = Probe(np.zeros((2, 2)), np.arange(2), lambda _: lambda batch: batch)
    defense = Defense(ExcludeInRound2(), rule, rollback=Rollback(rule, probe=probe))
    server_step = ServerStep(learning_rate, arrays, ["weight"])
    for server_round in 1, 2:
        # Client i's update adds 1 to coordinate i.
        models = [[arrays[0] + update] for update in np.eye(3)]
        updates = Updates(
            Layout(arrays), ("0", "1", "2"), models, np.ones(3), np.ones(3), [{}] * 3, server_round
        )
        parameters = map(ndarrays_to_parameters, (arrays, defense(updates).model))
        arrays = parameters_to_ndarrays(server_step.apply_aggregate(*parameters))
    np.testing.assert_allclose(arrays[0], [learning_rate, learning_rate, 0], atol=1e-12)
