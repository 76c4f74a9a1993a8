"""Tests for defenses loaded by import path, and for `defense.options`."""

import subprocess
import sys

import numpy as np
import pytest
from flwr.server.strategy import FedAvg, FedAvgM

from fed_app.config.components import DEFENSES
from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.server.defenses import check_defense
from fed_app.storage import checkpoints
from fed_app.strategies import Combination, Detection, Detector, Guarded, LayerAD, Rule

FLOWER = "flwr.server.strategy"


class LargestNormDetector(Detector):
    def __init__(self, count=1):
        self.count = count

    def detect(self, updates):
        ranks = (-updates.norms()).argsort().argsort()
        return Detection.excluding(ranks < self.count, "largest_norm")


class UnweightedMeanRule(Rule):
    def combine(self, updates):
        shares = np.full(len(updates), 1 / len(updates))
        return Combination(updates.apply_weighted_sum(shares), shares)


class CustomLayerAD(LayerAD):
    pass


class GuardedFedAvg(Guarded):
    def __init__(self, *, count, **options):
        super().__init__(FedAvg(), LargestNormDetector(count), **options)


class ResumableFedAvgM(FedAvgM):
    def state_dict(self):
        return {str(index): array for index, array in enumerate(self.momentum_vector)}

    def load_state_dict(self, state):
        self.momentum_vector = [state[str(index)] for index in range(len(state))]

    def configure_fit(self, server_round, parameters, client_manager):
        self.initial_parameters = parameters
        return super().configure_fit(server_round, parameters, client_manager)


class ServerCrash(BaseException):
    pass


def select_defense(name, options=""):
    return {"defense.name": name, "defense.options": options}


def load_model(directory):
    return list(checkpoints.recover_checkpoint(directory).model.values())


def get_excluded_nodes(directory):
    return [row["client"] for row in directory.read_clients(1) if row["excluded"] == "True"]


def crash_in_round_3(run_deployment, grid, settings):
    def crash_server(content):
        raise ServerCrash

    grid.reply_overrides[13, 3, "train"] = crash_server
    with pytest.raises(ServerCrash):
        run_deployment(grid, settings)
    grid.reply_overrides.clear()


@pytest.mark.parametrize("name", DEFENSES)
def test_check_defense_accepts_builtin_with_settings_of_other_defenses(name):
    settings = {"defense.beta": 0.3, "defense.num-malicious-clients": 2, "defense.name": name}
    assert check_defense(to_scenario(settings)) is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("missing_module:Name", "", "Cannot import"),
        ("math:sqrt", "", "subclass of Detector, Rule"),
        ("flwr.serverapp.strategy:FedAvg", "", "classic API"),
        ("fed_app.strategies:Rule", "", "abstract"),
        ("median", "beta = 0.1", "beta"),
        ("norm-clip", "max_norm = -1.0", "max_norm must be positive"),
        ("norm-clip", "max_norm = 'large'", "max_norm = 'large'"),
        ("layer-ad", "fraction_fit = 0.5", "cannot set fraction_fit"),
        (f"{__name__}:LargestNormDetector", "size = 2", "size"),
        (f"{FLOWER}:FedAdam", "rate = 2", "rate"),
        (f"{FLOWER}:FedProx", "proximal_mu = 0.1", "proximal term"),
    ],
)
def test_check_defense_rejects_invalid_name_or_option(name, options, message):
    with pytest.raises(FedwardError, match=message):
        check_defense(to_scenario(select_defense(name, options)))


def test_defenses_module_does_not_import_torch():
    code = "import sys, fed_app.server.defenses; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_builtin_defense_takes_options(run_deployment, grid):
    directory = run_deployment(grid, select_defense("norm-clip", "max-norm = 1e-6") | {"rounds": 1})
    assert all("clip" in row["reason"] for row in directory.read_clients(1))


@pytest.mark.parametrize("name", ["LargestNormDetector", "GuardedFedAvg"])
def test_custom_detector_excludes_clients_by_its_options(run_deployment, grid, name):
    settings = select_defense(f"{__name__}:{name}", "count = 2") | {"rounds": 1}
    assert len(get_excluded_nodes(run_deployment(grid, settings))) == 2


@pytest.mark.parametrize(
    ("name", "builtin_name"),
    [
        (f"{__name__}:UnweightedMeanRule", "fedavg"),
        (f"{__name__}:CustomLayerAD", "layer-ad"),
        (f"{FLOWER}:FedAvg", "fedavg"),
        (f"{FLOWER}:FedMedian", "median"),
    ],
)
def test_custom_defense_matches_equivalent_builtin(
    run_deployment, grid, write_data, name, builtin_name
):
    grid.configs[14] |= {"attack.name": "sign-flip", "attack.scale": 10.0}
    settings = {"data.path": write_data(1), "rounds": 1}
    custom = run_deployment(grid, settings | select_defense(name), out="custom")
    builtin = run_deployment(grid, settings | select_defense(builtin_name), out="builtin")
    assert custom.read_summary()["anchor_samples"] == builtin.read_summary()["anchor_samples"]
    for actual, expected in zip(load_model(custom), load_model(builtin), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["FedMedian", "FedAdam"])
def test_flower_strategy_gets_reply_validation(run_deployment, grid, name):
    def corrupt_count(content):
        content["fitres.num_examples"]["num_examples"] = -5
        return content

    grid.reply_overrides[12, 1, "train"] = corrupt_count
    directory = run_deployment(grid, select_defense(f"{FLOWER}:{name}"))
    assert get_excluded_nodes(directory) == ["12"]
    assert directory.read_summary()["accuracy"] > 0.9


def test_flower_strategy_runs_with_one_participant(run_deployment, grid):
    grid.online = {11}
    settings = select_defense(f"{FLOWER}:FedAvg") | {"clients": 1, "min-replies": 1, "rounds": 1}
    assert run_deployment(grid, settings).finished


@pytest.mark.parametrize(
    "settings",
    [
        select_defense(f"{FLOWER}:FedMedian"),
        select_defense(f"{__name__}:ResumableFedAvgM", "server_momentum = 0.9"),
    ],
    ids=["stateless", "state_dict"],
)
def test_flower_strategy_resumes_exactly(run_deployment, grid, settings):
    expected = load_model(run_deployment(grid, settings, out="uninterrupted"))
    crash_in_round_3(run_deployment, grid, settings)
    np.testing.assert_equal(load_model(run_deployment(grid, settings, resume=True)), expected)


def test_flower_strategy_without_state_dict_refuses_to_resume(run_deployment, grid):
    settings = select_defense(f"{FLOWER}:FedAdam")
    crash_in_round_3(run_deployment, grid, settings)
    with pytest.raises(FedwardError, match="Cannot resume: FedAdam has no state_dict"):
        run_deployment(grid, settings, resume=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, False),
        ({"adversarial.rate": 0.3}, True),
        ({"adversarial.selection": "auto"}, True),
        ({"defense.cohorts": True}, True),
        ({"adversarial.rate": 0.3, "defense.options": "adversarial_training = false"}, False),
    ],
)
def test_layer_ad_expects_adversarial_training_if_configured(settings, expected, monkeypatch):
    calls, initialize = [], LayerAD.__init__

    def record_arguments(self, **arguments):
        calls.append(arguments["adversarial_training"])
        initialize(self, **arguments)

    monkeypatch.setattr(LayerAD, "__init__", record_arguments)
    check_defense(to_scenario(settings))
    assert calls == [expected]
