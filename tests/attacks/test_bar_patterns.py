import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fed_app.attacks.bar_patterns import stamp_fixed_bars, stamp_moving_bars
from fed_app.attacks.triggers import TriggerContext, build_trigger
from fed_app.errors import FedwardError


def test_fixed_trigger_stamps_four_bars_in_corner():
    expected = torch.zeros(2, 3, 28, 28)
    expected[:, :, 0:3:2, :7] = torch.tensor([1.0, 1, 1, 0, 1, 1, 1])
    assert torch.equal(
        stamp_fixed_bars(torch.zeros(2, 3, 28, 28), np.random.default_rng(0)), expected
    )


def test_moving_trigger_covers_all_gaps_and_positions():
    stamped = stamp_moving_bars(torch.zeros(500, 1, 28, 28), np.random.default_rng(0))[:, 0]
    gaps = set()
    for image in stamped:
        (top, bottom), columns = image.any(1).nonzero().flatten(), image.any(0).nonzero().flatten()
        assert image.sum() == 12
        assert columns[2] - columns[0] == columns[5] - columns[3] == 2
        gaps.add((int(bottom - top) - 1, int(columns[3] - columns[2]) - 1))
    assert gaps == {(down, across) for down in (1, 2, 3) for across in (1, 2, 3)}
    assert stamped.any(0).any(0).all()
    assert stamped.any(0).any(1).all()


@pytest.mark.parametrize("trigger", [stamp_fixed_bars, stamp_moving_bars])
def test_trigger_sets_twelve_features_of_a_row(trigger):
    assert trigger(torch.zeros(9, 470), np.random.default_rng(0)).sum(1).tolist() == [12] * 9


@given(
    st.sampled_from([stamp_fixed_bars, stamp_moving_bars]),
    st.integers(0, 5),
    st.tuples(st.integers(1, 20)) | st.tuples(*[st.integers(1, 12)] * 3),
)
def test_trigger_returns_seeded_copy_for_any_shape(trigger, count, shape):
    inputs = torch.full((count, *shape), 0.5)
    stamped = trigger(inputs, np.random.default_rng(0))
    assert (inputs == 0.5).all()
    assert stamped.shape == inputs.shape
    assert ((stamped == 0.5) | (stamped == 1)).all()
    assert (stamped == 1).flatten(1).any(1).all()
    assert torch.equal(stamped, trigger(inputs, np.random.default_rng(0)))


def build_bars(name, options, group=0, dtype=torch.float32):
    samples = torch.zeros(4, 1, 28, 28, dtype=dtype)
    context = TriggerContext(8, group, 0, torch.nn.Identity(), samples, torch.zeros(4))
    return build_trigger(name, context, options)(samples, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["fixed", "moving"])
@pytest.mark.parametrize("group", [0, 1])
def test_value_option_sets_pixel_value(name, group):
    assert torch.equal(build_bars(name, {"value": 0.44}, group), 0.44 * build_bars(name, {}, group))


@pytest.mark.parametrize("name", ["fixed", "moving"])
@pytest.mark.parametrize("value", [-0.1, 255, "gray"])
def test_invalid_value_option_raises(name, value):
    with pytest.raises(FedwardError, match="must be a finite number from 0 to 1"):
        build_bars(name, {"value": value})


def test_value_option_raises_for_token_ids():
    with pytest.raises(FedwardError, match="does not apply to token ids"):
        build_bars("fixed", {"value": 0.5}, dtype=torch.int64)
