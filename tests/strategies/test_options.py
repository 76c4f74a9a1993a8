"""Constructor signatures and their error messages."""

import ast
import inspect

import numpy as np
import pytest

from fed_app import strategies
from fed_app.strategies import Probe, backdoor_baselines, builtin_strategies, message
from fed_app.strategies.detectors import MstADDetector
from fed_app.strategies.options import ReplyOptions

API_MODULES = [strategies.classic, message]


def test_misspelled_option_raises_type_error_with_suggestion(flower_api, strategy_name):
    with pytest.raises(
        TypeError, match=f"{strategy_name} has no option 'max_example'.*'max_examples'"
    ):
        flower_api.create_strategy(strategy_name, max_example=1)


def test_guarded_passes_options_to_default_detector(flower_api):
    probe = Probe(np.zeros((1, 1), "f"), np.zeros(1, int), None)
    first, second = (
        flower_api.create_strategy(
            "Guarded", probe=probe, trusted_clients=[3], seed=5
        ).defense.detector
        for _ in range(2)
    )
    assert (first.probe, first.trusted_clients) == (probe, {"3"})
    assert first.state_dict()["seed"].tolist() == second.state_dict()["seed"].tolist()


def test_guarded_rejects_detector_options_with_custom_detector(flower_api):
    with pytest.raises(TypeError, match="cannot be combined with detector"):
        flower_api.fedward.Guarded(flower_api.flower.FedAvg(), MstADDetector(), seed=0)


def test_krum_rejects_both_names_of_one_option():
    with pytest.raises(TypeError, match="same option"):
        message.Krum(num_malicious_clients=1, num_malicious_nodes=2)


def test_typed_options_cover_flower_fedavg(flower_api):
    module = message if flower_api.fedward is message else strategies.classic
    declared = module.options.StrategyOptions.__optional_keys__ - ReplyOptions.__optional_keys__
    assert (
        declared - {"layer_names"} == inspect.signature(flower_api.flower.FedAvg).parameters.keys()
    )


@pytest.mark.parametrize("module", API_MODULES)
def test_declared_signatures_match_shared_constructors(module):
    tree = ast.parse(inspect.getsource(module.builtin_strategies))
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    assert len(classes) == 20
    shared = vars(builtin_strategies) | vars(backdoor_baselines)
    for node in classes:
        declared = [arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)]
        expected = inspect.signature(shared[node.name].__init__).parameters
        assert [arg for arg in declared if "nodes" not in arg] == list(expected)
