"""Tests the attacks that change an attacker's training, on a small MLP."""

import numpy as np
import pytest
import torch

from fed_app.attacks.constrained import ConstrainedAttack
from fed_app.attacks.critical_layer import CriticalLayerAttack
from fed_app.clients.simulated import build_simulated_client
from fed_app.config.settings import to_scenario
from fed_app.datasets.population import build_population
from fed_app.errors import FedwardError
from fed_app.models.scenario_model import build_scenario_model
from fed_app.training.trainer import Trainer


@pytest.fixture
def prepare_job(tiny_settings):
    def prepare_attacker_job(server_round=1, **attack):
        settings = {f"attack.{key.replace('_', '-')}": value for key, value in attack.items()}
        scenario = to_scenario(tiny_settings | {"attack.share": 1.0, "train.lr": 0.05} | settings)
        client = build_simulated_client(scenario, 0, server_round)
        arrays = client.task.get_arrays(build_scenario_model(scenario, (24,), 3))
        trainer = Trainer(client.model, client.task, arrays)
        return client.build_job(trainer, server_round), trainer, arrays

    return prepare_attacker_job


@pytest.fixture
def compute_update(prepare_job):
    def compute_layer_updates(**settings):
        job, trainer, arrays = prepare_job(**settings)
        return [new - old for new, old in zip(trainer.run_job(job).arrays, arrays, strict=True)]

    return compute_layer_updates


def compute_distance(first, second):
    return np.sqrt(sum(np.square(a - b).sum() for a, b in zip(first, second, strict=True)))


def test_constrained_penalty_matches_formula():
    penalty = ConstrainedAttack().compute_penalty(torch.tensor([3.0, 4]), torch.tensor([3.0, 0]))
    assert penalty == pytest.approx(0.1 * 4 + 100 * (1 - 0.6))


def test_constrained_update_is_closer_to_honest_update(compute_update):
    honest, plain = compute_update(share=0.0), compute_update()
    options = "distance_weight = 0, cosine_weight = 0"
    assert compute_distance(compute_update(name="constrained", options=options), plain) < 1e-5
    constrained = compute_update(name="constrained")
    assert compute_distance(constrained, honest) < compute_distance(plain, honest)


@pytest.mark.parametrize(("threshold", "expected"), [(0.5, "b"), (0.8, "bc"), (1, "abc")])
def test_critical_layers_are_added_by_importance(threshold, expected):
    contributions = {"a.weight": 10, "b.weight": 60, "b.bias": 0, "c.weight": 30}
    merged = CriticalLayerAttack(threshold=threshold).merge_layers(
        dict.fromkeys(contributions, 0),
        dict.fromkeys(contributions, 1),
        lambda state: sum(contributions[key] * state[key] for key in state),
    )
    assert merged == {key: int(key[0] in expected) for key in contributions}


@pytest.mark.parametrize("label_mapping", ["all-to-one", "all-to-all"])
def test_critical_layer_reply_mixes_honest_and_poisoned_layers(compute_update, label_mapping):
    settings = {"label_mapping": label_mapping, "trigger": "blended"}
    honest, poisoned = compute_update(share=0.0), compute_update(**settings, options="opacity = 1")
    reply = compute_update(**settings, name="critical-layer", options="threshold = 0, opacity = 1")
    is_poisoned = list(map(np.array_equal, reply, poisoned, strict=True))
    assert sum(is_poisoned) == 2
    assert list(map(np.array_equal, reply, honest, strict=True)) == [
        not each for each in is_poisoned
    ]


def test_frozen_layers_keep_global_weights_for_one_job(compute_update):
    changes = [update.any() for update in compute_update(frozen_layers=1, clean_epochs=1)]
    assert changes == [True] * (len(changes) - 2) + [False] * 2
    assert all(update.any() for update in compute_update())
    with pytest.raises(FedwardError, match="frozen-layers = 99"):
        compute_update(frozen_layers=99)


def test_schedule_steps_rate_and_ends_with_clean_epochs(prepare_job, compute_update):
    job, *_ = prepare_job(epochs=5, lr=0.2, lr_step_epochs=2, clean_epochs=3)
    phases = [job, *job.later_phases]
    assert [phase.settings.epochs for phase in phases] == [2, 2, 1, 3]
    assert [phase.settings.lr for phase in phases] == pytest.approx([0.2, 0.02, 0.002, 0.002])
    assert [phase.data_transform is None for phase in phases] == [False, False, False, True]
    assert compute_distance(compute_update(clean_epochs=1), compute_update()) > 0


def test_attacker_trains_honestly_after_stop(compute_update, tiny_settings):
    population = build_population(to_scenario(tiny_settings | {"attack.stop": 2}))
    roles = [population.get_role(population.attackers[0], number) for number in (2, 3)]
    assert roles == ["attacker", "former-attacker"]
    honest = compute_update(server_round=3, share=0.0)
    assert compute_distance(compute_update(server_round=3, stop=2, epochs=5), honest) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": 3, "stop": 2}, "stop = 2 is before"),
        ({"label_mapping": "one-to-one", "source": 3}, "source is 3"),
        ({"label_mapping": "one-to-one", "source": 2}, "also a target"),
        ({"name": "alie", "options": "z = nan"}, "z = nan"),
        ({"name": "ipm", "options": "epsilon = 'large'"}, "epsilon = 'large'"),
        ({"name": "min-max", "options": "direction = 'up'"}, "direction = 'up'"),
        ({"name": "critical-layer", "options": "threshold = 2"}, "threshold = 2"),
        ({"name": "threshold-search", "options": "margin = -1"}, "margin = -1"),
    ],
)
def test_invalid_setting_error_names_cause(prepare_job, settings, message):
    with pytest.raises(FedwardError, match=message):
        prepare_job(**settings)


@pytest.mark.parametrize("name", ["mimicry", "anti-inversion"])
def test_adaptive_proximal_weight_reduces_distance_to_honest_update(compute_update, name):
    honest = compute_update(share=0.0)
    strong, weak = (compute_update(name=name, options=f"proximal_weight = {w}") for w in (30, 0))
    assert 0 < compute_distance(strong, honest) < compute_distance(weak, honest)


def test_threshold_search_scales_mimicry_direction(compute_update):
    honest, mimicry = compute_update(share=0.0), compute_update(name="mimicry")
    reply = compute_update(name="threshold-search", options="max_scale = 0.08, margin = 0")
    expected = [start + 0.07 * (end - start) for start, end in zip(honest, mimicry, strict=True)]
    assert compute_distance(reply, expected) < 1e-5
