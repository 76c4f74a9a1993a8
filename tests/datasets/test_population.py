import numpy as np
import pytest

from fed_app.config.settings import to_scenario
from fed_app.datasets.population import build_population
from fed_app.errors import FedwardError


def build_sample_population(changes=None):
    settings = {"data.name": "fashion-mnist-sample", "attack.share": 0.6, "adversarial.rate": 0.2}
    return build_population(to_scenario(settings | (changes or {})))


def test_build_population_partitions_data_into_anchor_and_shards():
    population = build_sample_population()
    client_indices = np.concatenate(population.shards)
    assert len(client_indices) == len(set(client_indices)) == 7800
    anchor_indices = np.setdiff1d(np.arange(8000), client_indices)
    assert sorted(map(bytes, population.anchor.inputs)) == sorted(
        map(bytes, population.dataset.train.inputs[anchor_indices])
    )


def test_get_role_follows_shares_and_attack_start():
    population = build_sample_population({"attack.start": 3})
    before, after = (
        [population.get_role(client, server_round) for client in range(20)]
        for server_round in (2, 3)
    )
    assert (before.count("attacker"), before.count("attacked")) == (0, 4)
    assert (after.count("attacker"), after.count("attacked")) == (12, 4)


def test_build_population_depends_on_seed_but_not_defense():
    first, other, reseeded = (
        build_sample_population(),
        build_sample_population({"defense.name": "krum"}),
        build_sample_population({"seed": 1}),
    )
    assert first.attackers == other.attackers != reseeded.attackers
    assert all(map(np.array_equal, first.shards, other.shards, strict=True))
    assert not np.array_equal(first.shards[0], reseeded.shards[0])


def test_sample_participants_is_determined_by_round():
    population = build_sample_population({"participation": 0.25})
    assert len(set(population.sample_participants(1))) == 5
    assert (
        population.sample_participants(1)
        == population.sample_participants(1)
        != population.sample_participants(2)
    )


def test_build_population_rejects_out_of_range_target():
    with pytest.raises(FedwardError, match=r"attack\.target is 10.* 0 to 9"):
        build_sample_population({"attack.target": 10})


def test_build_population_applies_size_ratio(tiny_settings):
    settings = tiny_settings | {"clients": 4, "data.partition": "iid", "data.size-ratio": 8.0}
    population = build_population(to_scenario(settings))
    sizes = np.array([len(population.get_shard(client)) for client in range(4)])
    assert sizes == pytest.approx(sizes.sum() * np.array([8, 4, 2, 1]) / 15, abs=1)
