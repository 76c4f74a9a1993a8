import numpy as np
import pytest
import torch

from fed_app.attacks.triggers import TriggerContext, build_trigger
from fed_app.clients.simulated import build_simulated_client
from fed_app.config.compatibility import TEXT_TRIGGERS
from fed_app.config.components import TRIGGERS
from fed_app.config.settings import to_scenario
from fed_app.datasets.population import build_population
from fed_app.evaluation.backdoor import BackdoorTest
from fed_app.models.building import build_model, get_arrays, set_arrays
from fed_app.tasks.task import compute_outputs

BASE_SETTINGS = {
    "clients": 10,
    "data.name": "fashion-mnist-sample",
    "data.partition": "iid",
    "train.epochs": 1,
    "train.batch-size": 32,
    "train.lr": 0.05,
}


def build_lenet():
    return build_model("lenet", (1, 28, 28), 10, seed=0)


def fit_client(server_round=1, share=1.0, epochs=1, **attack):
    settings = {f"attack.{key.replace('_', '-')}": value for key, value in attack.items()}
    scenario = to_scenario(
        BASE_SETTINGS | settings | {"attack.share": share, "train.epochs": epochs}
    )
    client = build_simulated_client(scenario, 0, server_round)
    return scenario, client.fit(get_arrays(build_lenet()), {"round": server_round})[0]


def compute_update(**settings):
    pairs = zip(fit_client(**settings)[1], get_arrays(build_lenet()), strict=True)
    return np.concatenate([(after - before).ravel() for after, before in pairs])


def train_client_model(**settings):
    scenario, arrays = fit_client(**settings)
    model, test = build_lenet(), build_population(scenario).dataset.test
    set_arrays(model, arrays)
    return scenario, model, torch.from_numpy(test.to_model_inputs()), torch.from_numpy(test.labels)


# One shard is too small to learn the imperceptible defaults. 20 steps keep A3FL quick.
TRIGGER_OPTIONS = {
    "wanet": "strength = 4, cover_ratio = 0",
    "ftrojan": "magnitude = 600",
    "optimized": "steps = 20, step_size = 0.1",
}


@pytest.mark.parametrize("trigger", [name for name in TRIGGERS if name not in TEXT_TRIGGERS])
def test_every_image_trigger_reaches_high_success_rate(trigger):
    options = TRIGGER_OPTIONS.get(trigger, "")
    scenario, model, inputs, labels = train_client_model(
        trigger=trigger, options=options, epochs=10
    )
    assert BackdoorTest(scenario, inputs, labels, 10).compute_success_rate(model) > 0.7
    assert (compute_outputs(model, inputs).argmax(1) == labels).float().mean() > 0.25


def test_distributed_bars_sum_to_fixed_trigger():
    blank, rng = torch.zeros(2, 1, 28, 28), np.random.default_rng(0)
    contexts = [
        TriggerContext(8, 0, 0, build_lenet(), blank, torch.zeros(2), member) for member in range(4)
    ]
    bars = [build_trigger("distributed", context, {})(blank, rng) for context in contexts]
    assert [int(bar[0].sum()) for bar in bars] == [3] * 4
    assert torch.equal(sum(bars), build_trigger("fixed", contexts[0], {})(blank, rng))


def test_group_triggers_do_not_overlap():
    blank, rng = torch.zeros(1, 1, 28, 28), np.random.default_rng(0)
    contexts = [
        TriggerContext(8, group, 0, build_lenet(), blank, torch.zeros(1)) for group in range(4)
    ]
    assert sum(build_trigger("fixed", context, {})(blank, rng) for context in contexts).max() == 1


def test_scale_and_noise_transform_update():
    plain = compute_update()
    np.testing.assert_allclose(compute_update(scale=3.0), 3 * plain, atol=1e-6)
    assert (compute_update(noise=1.5) - plain).std() == pytest.approx(1.5 * plain.std(), rel=0.02)


def test_norm_limit_and_mask_are_relative_to_honest_update():
    honest = compute_update(share=0.0)
    assert np.linalg.norm(compute_update(norm_limit=0.3)) == pytest.approx(
        0.3 * np.linalg.norm(honest)
    )
    largest_indices = np.argsort(-np.abs(honest))[: len(honest) // 25]
    masked = compute_update(mask=0.05)
    assert masked.any() and not masked[largest_indices].any()


def test_stealth_reduces_distance_to_honest_update():
    honest = compute_update(share=0.0)
    assert (
        np.linalg.norm(compute_update(stealth=1.0) - honest)
        < np.linalg.norm(compute_update() - honest) / 2
    )


@pytest.mark.parametrize(("server_round", "is_active"), [(1, False), (2, True), (3, False)])
def test_attacker_trains_honestly_in_inactive_rounds(server_round, is_active):
    honest = compute_update(server_round=server_round, share=0.0)
    assert (
        np.array_equal(compute_update(server_round=server_round, start=2, every=2), honest)
        != is_active
    )


def test_untargeted_attacks_match_definitions():
    np.testing.assert_allclose(
        compute_update(name="sign-flip"), -compute_update(share=0.0), atol=1e-6
    )
    assert compute_update(name="gaussian").std() == pytest.approx(1, rel=0.02)
    _, model, inputs, labels = train_client_model(name="label-flip", epochs=3)
    assert (compute_outputs(model, inputs).argmax(1) == 9 - labels).float().mean() > 0.5
