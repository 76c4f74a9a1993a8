import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.spatial.distance import pdist

from fed_app.attacks.omniscient import (
    DIRECTIONS,
    AlieAttack,
    IpmAttack,
    MinMaxAttack,
    compute_alie_z,
)

HONEST = np.array([[1.0, 0.0], [3.0, 4.0]] * 4)


def test_alie_subtracts_z_standard_deviations():
    assert compute_alie_z(16, 4) == pytest.approx(0.157, abs=1e-3)
    assert compute_alie_z(1, 9) == 0
    np.testing.assert_allclose(AlieAttack(z=1.5).craft_update(HONEST, 2), [0.5, -1.0])
    np.testing.assert_allclose(AlieAttack().craft_update(HONEST, 8), [0.85, -0.3], atol=1e-3)


def test_ipm_scales_negated_mean():
    np.testing.assert_allclose(IpmAttack().craft_update(HONEST, 2), [-0.2, -0.2])
    update = IpmAttack(epsilon="negate").craft_update(HONEST, 2)
    np.testing.assert_allclose(HONEST.sum(0) + 2 * update, -HONEST.sum(0))


@given(strategies.integers(2, 9), strategies.sampled_from(list(DIRECTIONS)))
def test_min_max_distance_over_all_layers_equals_honest_diameter(count, direction):
    honest = np.random.default_rng(count).normal(size=(count, 11))
    layers = honest[:, :6].reshape(count, 2, 3), honest[:, 6:10], honest[:, 10]
    updates = MinMaxAttack(direction=direction).craft_updates(iter(layers), 3)
    update = np.concatenate([np.ravel(part) for part in updates])
    assert np.linalg.norm(honest - update, axis=1).max() == pytest.approx(pdist(honest).max())
    gammas = (honest.mean(0) - update) / DIRECTIONS[direction](honest)
    np.testing.assert_allclose(gammas, abs(gammas[0]))


def test_min_max_copies_single_honest_update():
    np.testing.assert_array_equal(MinMaxAttack().craft_update(HONEST[:1], 3), HONEST[0])
