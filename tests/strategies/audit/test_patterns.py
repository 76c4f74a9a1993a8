import numpy as np
import pytest

from fed_app.strategies.audit.config import CONFIG
from fed_app.strategies.audit.patterns import Pattern, build_pattern_sets


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(1,), (30,), (2, 9), (3, 6, 5)])
def test_patterns_have_their_size_and_respect_bounds(shape, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.random((20, *shape))
    rows, bounds = inputs.reshape(20, -1), (np.full((1, 1), 0.1), np.full((1, 1), 0.9))
    for pattern_set in build_pattern_sets(inputs):
        gradient = Pattern(*rng.normal(size=(2, 1, rows.shape[1])), *bounds)
        relaxed = Pattern(*pattern_set.select_pattern(gradient, rng.random()), *bounds)
        pattern = Pattern(*pattern_set.round_pattern(relaxed), *bounds)
        stamped = pattern.stamp_inputs(rows)
        assert ((stamped == rows) | (abs(stamped - 0.5) <= np.maximum(abs(rows - 0.5), 0.4))).all()
        if pattern_set.kind == "sparse":
            assert (stamped != rows).any(axis=0).sum() <= CONFIG.min_sparse_size
            assert np.isin(stamped[stamped != rows], [0.1, 0.9]).all()
        elif pattern_set.kind == "periodic":
            magnitudes = abs(np.fft.fftn(pattern.offset.reshape(shape)))
            assert 0 < (magnitudes > 1e-9).sum() <= 2 * CONFIG.wave_count + 2
        else:
            spread = np.sqrt(rows.var(axis=0).sum())
            assert np.linalg.norm(pattern.offset) == pytest.approx(CONFIG.dense_radius * spread)
