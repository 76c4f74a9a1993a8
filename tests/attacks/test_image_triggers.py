import numpy as np
import pytest
import torch
from scipy.fft import dctn

from fed_app.attacks.poisoning import CoveredTrigger, Poisoning
from fed_app.attacks.triggers import TriggerContext, build_trigger
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.storage.import_guard import get_code_settings

RNG = np.random.default_rng(0)


def create_trigger(name, inputs, member=None, **options):
    return build_trigger(name, TriggerContext(8, 0, 0, None, inputs, None, member), options)


def compute_pattern(name, shape):
    gray = torch.full((1, *shape), 0.5)
    return (create_trigger(name, gray)(gray, RNG) - gray)[0].numpy()


def test_square_covers_five_pixels_near_bottom_right_corner():
    pattern = compute_pattern("square", (3, 32, 32))
    assert pattern[:, 25:30, 25:30].all() and np.count_nonzero(pattern) == 75


def test_sig_adds_sinusoid_along_columns():
    expected = 40 / 255 * np.sin(2 * np.pi * 6 * np.arange(28) / 28)
    np.testing.assert_allclose(compute_pattern("sig", (1, 9, 28))[0], [expected] * 9, atol=1e-5)


def test_ftrojan_changes_two_chroma_coefficients():
    red, green, blue = 255 * compute_pattern("ftrojan", (3, 32, 32))
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    expected = np.zeros((32, 32))
    expected[15, 15] = expected[31, 31] = 30
    np.testing.assert_allclose(luma, 0, atol=1e-3)
    for chroma in (red - luma) / 1.402, (blue - luma) / 1.772:
        np.testing.assert_allclose(dctn(chroma, norm="ortho"), expected, atol=1e-2)


def test_ftrojan_scales_coefficients_to_gray_image_size():
    expected = np.zeros((16, 64))
    expected[7, 31] = expected[15, 63] = 30
    pattern = 255 * compute_pattern("ftrojan", (1, 16, 64))[0]
    np.testing.assert_allclose(dctn(pattern, norm="ortho"), expected, atol=1e-2)


def test_wanet_displacement_matches_strength_and_cover_adds_jitter():
    # Each pixel holds its coordinates, so a warped image is the sampling grid.
    axis = torch.linspace(-1, 1, 31)
    identity = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))[None]
    trigger = create_trigger("wanet", identity, grid_size=31)
    warped = trigger(identity, RNG)
    field = 31 * (warped - identity)[..., 1:-1, 1:-1]
    assert field.abs().mean() == pytest.approx(0.5, rel=0.03)
    jitter = 31 * (trigger.apply_cover(identity, RNG) - warped)[..., 1:-1, 1:-1]
    assert jitter.abs().max() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(("rate", "counts"), [(0.1, [70, 10, 20]), (0.5, [25, 50, 25])])
def test_cover_samples_keep_labels(rate, counts):
    trigger = CoveredTrigger(lambda inputs, rng: inputs + 1, lambda inputs, rng: inputs + 2, 2)
    zeros = torch.zeros(100, dtype=torch.int64)
    inputs, labels = Poisoning(trigger, 1, rate)(zeros.clone(), zeros.clone(), RNG)
    assert inputs.bincount().tolist() == counts
    assert torch.equal(labels == 1, inputs == 1)


@pytest.mark.parametrize("name", ["square", "sig", "wanet", "ftrojan", "edge-case"])
def test_image_trigger_rejects_rows_and_text(name):
    for settings in {"data.name": "csv"}, {"data.name": "text", "model.name": "hf:a/b"}:
        with pytest.raises(FedwardError, match=f"attack.trigger = '{name}'"):
            to_scenario(settings | {"attack.trigger": name})
    with pytest.raises(FedwardError, match=r"shape \(24,\)"):
        create_trigger(name, torch.zeros(2, 24))


@pytest.mark.parametrize(
    ("samples", "shape"),
    [
        (None, (3, 12, 12)),
        (RNG.integers(256, size=(10, 5, 5, 3), dtype=np.uint8), (1, 12, 12)),
        (RNG.random((10, 24)), (24,)),
    ],
)
def test_edge_case_tests_on_held_out_inputs(samples, shape, tmp_path):
    inputs, options = torch.zeros(200, *shape), {}
    if samples is not None:
        np.save(path := tmp_path / "cases.npy", samples)
        options["path"] = str(path)
    train, test = (
        create_trigger("edge-case", inputs, m, **options)(inputs, RNG) for m in (0, None)
    )
    assert train.shape == test.shape == inputs.shape and 0.5 < train.max() <= 1
    counts = [len(rows.unique(dim=0)) for rows in (train, test, torch.cat([train, test]))]
    assert counts[0] + counts[1] == counts[2] == (179 if samples is None else 10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"a,b\n1,2\n", "not a .npy file"),
        (np.array([{}, {}]), "not a .npy file"),
        (np.zeros((4, 8, 8)), "expected uint8"),
        (np.zeros((1, 8, 8), np.uint8), "expected at least 2"),
    ],
)
def test_edge_case_invalid_file_error_names_cause(content, message, tmp_path):
    path = tmp_path / "cases.npy"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        np.save(path, content)
    with pytest.raises(FedwardError, match=message):
        create_trigger("edge-case", torch.zeros(1, 1, 8, 8), path=str(path))


def test_edge_case_path_requires_confirmation(tmp_path):
    settings = {"attack.trigger": "edge-case"}
    assert not get_code_settings(to_scenario(settings))
    scenario = to_scenario(settings | {"attack.options.path": str(tmp_path / "cases.npy")})
    assert get_code_settings(scenario) == {"attack.options": scenario.attack.options}
    with pytest.raises(FedwardError, match="absolute path"):
        to_scenario(settings | {"attack.options.path": "cases.npy"})
