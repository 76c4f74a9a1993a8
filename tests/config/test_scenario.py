from pathlib import Path

import pytest

from fed_app.config.settings import DEFAULTS, to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.simulation.presets import PRESETS, read_settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"round": 3}, "Unknown key 'round'. Did you mean 'rounds'?"),
        ({"epochs": 3}, "Did you mean 'train.epochs'?"),
        ({"train.batch_size": 3}, "Did you mean 'train.batch-size'?"),
        ({"defense": "krum"}, "Did you mean 'defense.name'?"),
        ({"defense.name": "LayerAD"}, "defense.name = 'LayerAD': did you mean 'layer-ad'?"),
        ({"defense.name": "../my:Rule"}, "an import path has the form 'package.module:name'"),
        ({"defense.options": "count"}, "defense.options = 'count': should be TOML"),
        ({"rounds": "3"}, "rounds = '3': should be a valid integer"),
        ({"rounds": 2.5}, "rounds = 2.5: should be a valid integer"),
        ({"rounds": True}, "rounds = True: should be a valid integer"),
        ({"seed": [1, 2]}, "seed = [1, 2]: should be a valid integer"),
        ({"attack.share": 60}, "attack.share = 60: should be less than or equal to 1"),
        ({"train.lr": float("nan")}, "train.lr = nan: should be a finite number"),
        ({"attack.share": 0.6, "adversarial.rate": 0.6}, "more than all clients"),
        ({"defense.name": "fltrust", "defense.anchor-samples": 0}, "needs defense.anchor-samples"),
        ({"defense.name": "sfat", "defense.anchor-samples": 0}, "needs defense.anchor-samples"),
        ({"defense.name": "sfat", "model.name": "hf:a/b"}, "'sfat' needs continuous inputs"),
        ({"ema-decay": 1}, "ema-decay = 1: should be less than 1"),
    ],
)
def test_to_scenario_error_names_key_and_cause(settings, message):
    with pytest.raises(FedwardError) as error:
        to_scenario(settings)
    assert message in str(error.value)


def test_to_scenario_reports_all_errors():
    with pytest.raises(FedwardError) as error:
        to_scenario({"sed": 1, "clients": 0, "data.alpha": -1})
    assert len(str(error.value).splitlines()) == 3


def test_float_setting_accepts_integer():
    assert to_scenario({"attack.share": 1}) == to_scenario({"attack.share": 1.0})


@pytest.mark.parametrize(("share", "count"), [(0, 0), (0.001, 1), (0.05, 3), (0.7, 35), (1, 50)])
def test_count_clients_rounds_to_nearest_integer(share, count):
    assert to_scenario({"clients": 50}).count_clients(share) == count


@pytest.mark.parametrize("name", PRESETS)
def test_preset_round_trips_through_settings(name):
    scenario = to_scenario(read_settings(name))
    assert to_scenario(to_settings(scenario)) == scenario


def test_auto_scaling_uses_quantiles_only_in_simulation():
    data = to_scenario({}).data
    assert data.get_reader_options()["scaling"] == "quantile"
    assert data.get_reader_options(deployed=True)["scaling"] == "squash"


def test_running_page_documents_every_general_key():
    manual = (Path(__file__).parents[2] / "docs/running.md").read_text(encoding="utf-8")
    keys = [key for key in DEFAULTS if not key.startswith(("attack.", "adversarial.", "data."))]
    assert [key for key in keys if f"`{key}`" not in manual] == []
