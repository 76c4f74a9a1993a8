"""Tests the components of the adaptive attacks."""

import numpy as np
import pytest
import torch

from fed_app.attacks.anti_inversion import MAX_PARTIAL_SHARE, build_cover_samples
from fed_app.attacks.mimicry import LayerStatistics
from fed_app.attacks.threshold_search import find_largest_scale


@pytest.mark.parametrize(("limit", "expected"), [(0.1, 0), (0.8, 0.75), (1, 1), (9, 1.75)])
def test_scale_search_returns_largest_accepted_step(limit, expected):
    assert find_largest_scale(lambda scale: scale <= limit, 2) == expected


def test_layer_statistics_amplify_direction_without_clean_variance():
    layer = LayerStatistics(torch.zeros(1, 2), torch.tensor([[1.0, 0], [-1, 0]]))
    spanned, orthogonal = (layer.compute_statistics(row[None]) for row in torch.eye(2))
    assert spanned[0] == orthogonal[0]
    assert (orthogonal - spanned)[1:3].tolist() == pytest.approx([np.log(21) / 2] * 2, abs=1e-4)


def test_cover_samples_have_partial_trigger_and_preserve_inputs():
    inputs = torch.zeros(30, 1000)
    samples = build_cover_samples(inputs, torch.ones_like(inputs), np.random.default_rng(0))
    assert 0 < samples[::3].mean(dim=1).max() < MAX_PARTIAL_SHARE + 0.05
    assert samples[2::3].min() > 0
    assert not inputs.any()
