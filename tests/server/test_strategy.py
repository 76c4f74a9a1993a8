"""Tests for `build_strategy`, with one or two rounds of trained client updates."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.common import FitIns, FitRes, ndarrays_to_parameters, parameters_to_ndarrays

from fed_app.clients.simulated import build_simulated_client
from fed_app.config.components import DEFENSES
from fed_app.config.settings import to_scenario
from fed_app.datasets.population import build_population
from fed_app.errors import FedwardError
from fed_app.models.building import build_model, get_arrays
from fed_app.server.collusion import craft_colluding_replies
from fed_app.server.strategy import build_strategy
from fed_app.strategies import Defense, Updates
from fed_app.strategies.cohorts import UNCONFIRMED
from fed_app.strategies.rules import MedianRule

BASE_SETTINGS = {
    "seed": 7,
    "clients": 12,
    "data.name": "fashion-mnist-sample",
    "train.epochs": 2,
    "train.batch-size": 32,
    "train.lr": 0.04,
    "train.momentum": 0.9,
}
ADVERSARIAL_SETTINGS = {
    "data.partition": "iid",
    "train.epochs": 1,
    "adversarial.steps": 2,
    "adversarial.step": 0.06,
    "defense.name": "median",
    "defense.cohorts": True,
}


class Simulation:
    """Runs a population and its strategy in-process, without Flower's runtime."""

    secret = b""
    shape = (1, 28, 28)

    def __init__(self, settings):
        self.scenario = to_scenario(BASE_SETTINGS | settings)
        self.population = build_population(self.scenario)
        self.anchor, self.classes = self.population.anchor, self.population.dataset.classes
        model = build_model("lenet", (1, 28, 28), 10, seed=0)
        self.arrays, self.round = get_arrays(model), 0
        self.strategy = build_strategy(self.scenario, self, model)
        self.attackers = sorted(self.population.attackers)

    def get_role(self, client, server_round):
        return self.population.get_role(int(client), server_round)

    def run_round(self):
        """Train and aggregate one round, and return the excluded clients."""
        self.round += 1
        config, results = {"round": self.round}, []
        for client in range(self.scenario.clients):
            reply = build_simulated_client(self.scenario, client, self.round).fit(
                self.arrays, config
            )
            result = FitRes(None, ndarrays_to_parameters(reply[0]), *reply[1:])
            results.append((SimpleNamespace(cid=str(client)), result))
        craft_colluding_replies(
            self.population, FitIns(ndarrays_to_parameters(self.arrays), config), results
        )
        models = {proxy.cid: parameters_to_ndarrays(r.parameters) for proxy, r in results}
        counts = [result.num_examples for _, result in results]
        updates = Updates.of(models, self.arrays, weights=counts, round=self.round)
        self.updates = replace(updates, metrics=[result.metrics for _, result in results])
        self.verdict = self.strategy.defense(self.updates)
        self.arrays = self.verdict.model
        return sorted(map(int, self.verdict.excluded))


def mark_known_failure(settings, reason):
    mark = pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
    return pytest.param(settings, marks=mark)


@pytest.mark.parametrize(
    "settings",
    [
        {"attack.share": 0.75},
        mark_known_failure(
            {"attack.share": 0.33, "attack.noise": 1.5, "defense.anchor-samples": 0},
            "Without server samples, LayerAD misses attackers that add noise.",
        ),
        mark_known_failure(
            {"attack.share": 0.58, "attack.poison-rate": 0.05},
            "LayerAD misses most attackers at a poison rate of 0.05.",
        ),
        {"attack.share": 0.58, "attack.name": "mixed"},
        {"attack.share": 0.08, "attack.scale": 5.0},
        {"attack.share": 0.58, "attack.name": "label-flip"},
        {"attack.share": 0.58, "attack.name": "sign-flip"},
        {"attack.share": 0.58, "attack.name": "alie", "attack.options": "z = 1.5"},
        {"data.shift-share": 0.33},
        {"data.alpha": 0.1},
    ],
    ids=str,
)
def test_layer_ad_excludes_exactly_the_attackers_by_round_2(settings):
    simulation = Simulation(settings)
    simulation.run_round()
    assert simulation.run_round() == simulation.attackers


MINORITY_ATTACK_SETTINGS = {"clients": 20, "attack.share": 0.2}


def test_layer_ad_excludes_stealth_attackers_by_round_2():
    simulation = Simulation(MINORITY_ATTACK_SETTINGS | {"attack.stealth": 0.3})
    assert set(simulation.run_round()) <= set(simulation.attackers)
    assert simulation.run_round() == simulation.attackers


def test_layer_ad_defers_backdoor_group_and_records_target_class():
    simulation = Simulation({"attack.share": 0.58})
    assert simulation.run_round() == simulation.attackers
    assert all(reason.startswith("update_deferred (") for reason in simulation.verdict.exclusions)
    state = simulation.strategy.defense.detector.state_dict()
    assert state["targets"][state["evidence"].argmax()] == simulation.scenario.attack.target


def test_oracle_excludes_attackers_from_attack_start():
    settings = {"attack.share": 0.25, "attack.start": 2, "train.epochs": 1}
    simulation = Simulation(settings | {"defense.name": "oracle"})
    assert (simulation.run_round(), simulation.run_round()) == ([], simulation.attackers)


def test_layer_ad_never_excludes_trusted_nodes():
    attackers = Simulation({"attack.share": 0.33}).attackers
    simulation = Simulation({"attack.share": 0.33, "defense.trusted-nodes": f"{attackers[0]}, 99"})
    assert simulation.run_round() == attackers[1:]


def test_cohort_median_weights_cohorts_by_example_count():
    simulation = Simulation(ADVERSARIAL_SETTINGS | {"adversarial.rate": 0.33})
    simulation.run_round()
    robust = np.isin(np.arange(12), list(simulation.population.attacked))
    median = Defense(rule=MedianRule())
    robust_model, standard_model = (
        median(simulation.updates.select_rows(np.flatnonzero(s))).model for s in (robust, ~robust)
    )
    np.testing.assert_allclose(
        simulation.arrays[2], robust_model[2] / 3 + 2 * standard_model[2] / 3, atol=1e-6
    )


@pytest.mark.parametrize("cover", ["claim", "train"])
def test_cohort_of_only_attackers_falls_back_to_median(cover):
    simulation = Simulation(ADVERSARIAL_SETTINGS | {"attack.share": 0.33, "attack.cover": cover})
    simulation.run_round()
    unconfirmed_clients = [
        int(record.client) for record in simulation.verdict.clients if record.reason == UNCONFIRMED
    ]
    assert unconfirmed_clients == simulation.attackers
    median_model = Defense(rule=MedianRule())(simulation.updates).model
    assert all(map(np.array_equal, simulation.arrays, median_model, strict=True))


def test_cohorts_recognize_custom_adversarial_loss():
    custom_loss = "fed_app.training.adversarial_losses:trades"
    rule = Simulation(
        ADVERSARIAL_SETTINGS | {"adversarial.loss": custom_loss}
    ).strategy.defense.rule
    declared = [
        rule.declares({"declared_loss": loss}) for loss in (custom_loss, "mart", "standard")
    ]
    assert declared == [True, True, False]


@pytest.mark.parametrize("name", DEFENSES)
def test_builtin_defense_builds_and_aggregates(name):
    simulation = Simulation({"defense.name": name, "train.epochs": 1})
    rng = np.random.default_rng(0)
    models = {
        str(client): [a + rng.normal(0, 0.01, a.shape).astype("f") for a in simulation.arrays]
        for client in range(12)
    }
    verdict = simulation.strategy.defense(Updates.of(models, simulation.arrays))
    assert sum(record.weight for record in verdict.clients) == pytest.approx(1)


def test_build_strategy_rejects_too_many_malicious_clients():
    with pytest.raises(FedwardError, match="bulyan"):
        Simulation({"defense.name": "bulyan", "defense.num-malicious-clients": 3})
