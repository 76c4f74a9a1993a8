"""The part of a rollback that is applied, with and without a probe."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.strategies import Probe, Updates
from fed_app.strategies.correction_limit import (
    MAX_UPDATE_ROW_COUNT,
    limit_correction,
    remove_trained_directions,
)
from fed_app.strategies.rules import Combination


@given(
    seed=st.integers(0, 1000),
    output_count=st.sampled_from([3, MAX_UPDATE_ROW_COUNT]),
    is_transposed=st.booleans(),
)
def test_remove_trained_directions_keeps_only_unused_inputs(seed, output_count, is_transposed):
    rng, orient = np.random.default_rng(seed), np.transpose if is_transposed else np.asarray
    used, unused = np.linalg.qr(rng.normal(size=(50, 2)))[0].T
    model = [orient(rng.normal(size=(output_count, 50))), np.zeros(output_count)]
    errors = rng.normal(size=(4, output_count))
    models = {
        client: [model[0] + orient(np.outer(error, used)), error]
        for client, error in zip("abcd", errors, strict=True)
    }
    ones = np.ones(output_count)
    correction = [orient(np.outer(ones, used + unused)).ravel(), ones]
    remainder, _ = remove_trained_directions(correction, Updates.of(models, model))
    rows = orient(remainder.reshape(model[0].shape))
    np.testing.assert_allclose(rows @ unused, 1, atol=1e-6)
    assert abs(rows @ used).max() < 0.02


def apply_limit(correction, **probe_options):
    """Limit `correction` for the model w = (1, 0). The samples have x₂ = 0 and the loss 1."""
    weights, inputs = np.array([1.0, 0.0]), np.array([[1.0, 0.0], [1.0, 0.0]])
    probe = Probe(
        inputs,
        np.array([0.0, 2.0]),
        lambda m: lambda x: x @ m[0],
        task="regression",
        **probe_options,
    )
    kept = Updates.of({"a": [weights]}, [weights])
    return limit_correction([np.array(correction)], Combination([weights], np.ones(1)), kept, probe)


@pytest.mark.parametrize(("first", "fraction"), [(0.3, 1), (0.6, 0.5), (1.2, 0.25)])
def test_limit_selects_largest_fraction_within_loss_ratio(first, fraction):
    np.testing.assert_allclose(apply_limit([first, 5]), [[fraction * first, fraction * 5]])


@pytest.mark.parametrize("first", [2.0, np.nan])
def test_limit_rejects_correction_that_raises_loss(first):
    assert apply_limit([first, 5]) is None


def test_limit_keeps_direction_that_samples_do_not_use():
    ((used, unused),) = apply_limit([2.0, 5], compute_layer_inputs=lambda _, batch: {0: batch})
    assert used**2 <= 0.1
    assert unused == pytest.approx(5)


def test_limit_without_probe_clips_to_median_norm():
    kept = Updates.of({str(norm): [np.array([norm, 0.0])] for norm in (1, 2, 9)}, [np.zeros(2)])
    limited = limit_correction([np.array([6.0, 8.0])], None, kept, None)
    np.testing.assert_allclose(limited, [[1.2, 1.6]])
