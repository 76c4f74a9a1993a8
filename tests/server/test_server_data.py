import numpy as np
import pytest

from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.server.server_data import create_run_directory, load_server_data


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.name": "fashion-mnist-sample"}, "the demo's data"),
        ({"defense.name": "oracle"}, "needs a simulation"),
        ({"defense.name": "fltrust"}, "set data.path"),
        ({"defense.name": "sfat"}, "set data.path"),
        ({"defense.options": "count = 2"}, "count"),
        ({"min-replies": 5}, "clients is only 4"),
        ({"defense.trusted-nodes": "hospital"}, "flwr supernode list"),
    ],
)
def test_create_run_directory_rejects_undeployable_settings(
    base_settings, tmp_path, overrides, message
):
    with pytest.raises(FedwardError, match=message):
        create_run_directory(base_settings | overrides, tmp_path / "run", resume=False)
    assert not (tmp_path / "run").exists()


def test_resume_allows_changing_only_adjustable_keys(base_settings, tmp_path):
    create_run_directory(base_settings, tmp_path, resume=False)
    overrides = {"clients": 3, "min-replies": 1, "round-timeout": 9.0}
    assert create_run_directory(
        base_settings | overrides, tmp_path, resume=True
    ).scenario == to_scenario(base_settings | overrides)
    with pytest.raises(FedwardError, match=r"train\.lr"):
        create_run_directory(base_settings | {"train.lr": 0.5}, tmp_path, resume=True)


def test_load_server_data_balances_anchor_classes(base_settings, tmp_path):
    labels = np.repeat([0, 1, 2], [50, 30, 2])
    np.savez(tmp_path / "server.npz", x=np.random.default_rng(0).random((82, 6)), y=labels)
    data_settings = {"data.path": str(tmp_path / "server.npz"), "data.test-share": 0.0}
    dataset, _ = load_server_data(
        to_scenario(base_settings | data_settings | {"defense.anchor-samples": 22}), b"secret"
    )
    assert np.bincount(dataset.train.labels).tolist() == [10, 10, 2]


def test_load_server_data_is_empty_without_data_path():
    dataset, _ = load_server_data(to_scenario({"data.name": "cifar10"}), b"secret")
    assert (len(dataset.train), len(dataset.test), dataset.shape) == (0, 0, (3, 32, 32))
