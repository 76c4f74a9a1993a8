import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.config.settings import to_scenario
from fed_app.errors import FedwardError
from fed_app.simulation import launcher, resources

GIB = 1 << 30


def build_config(settings, workers=None):
    return launcher._build_federation_config([to_scenario(settings)], workers)


@pytest.mark.parametrize(
    ("settings", "gpu_gibibytes", "expected_count"),
    [
        ({"model.name": "nin"}, [], 16),
        ({"model.name": "nin"}, [4], 1),
        ({"model.name": "nin"}, [24], 5),
        ({"model.name": "nin"}, [80], 16),
        ({"model.name": "nin"}, [16, 24], 6),
        ({"model.name": "lenet"}, [4], 16),
        ({"model.name": "lenet", "device": "cuda"}, [4], 1),
    ],
)
def test_limit_worker_count_follows_gpu_memory(settings, gpu_gibibytes, expected_count):
    gpu_bytes = [size * GIB for size in gpu_gibibytes]
    assert resources.limit_worker_count(16, [to_scenario(settings)], gpu_bytes) == expected_count


@given(st.integers(1, 128), st.integers(1, 8))
def test_compute_gpu_share_fits_all_workers(worker_count, gpu_count):
    share = resources.compute_gpu_share(worker_count, gpu_count)
    assert 0 < share <= 1
    assert int(1 / share) * gpu_count >= worker_count


def test_federation_config_requests_share_of_local_gpu(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(resources, "get_local_gpu_memory", lambda scenarios: [4 * GIB])
    config = build_config({"model.name": "nin"})
    assert (config["num-supernodes"], config["client-resources-num-gpus"]) == (1, 1)
    assert build_config({"model.name": "nin"}, workers=4)["client-resources-num-gpus"] == 0.25


def test_federation_config_requests_gpus_only_if_cluster_has_them(monkeypatch):
    def mock_query(*result):
        completed = subprocess.CompletedProcess([], *result)
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: completed)

    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    mock_query(0, "3\n")
    assert build_config({"model.name": "nin"})["client-resources-num-gpus"] == 0.25
    assert "client-resources-num-gpus" not in build_config({"model.name": "lenet"})
    mock_query(0, "0\n")
    assert "client-resources-num-gpus" not in build_config({"model.name": "nin"})
    mock_query(1, "", "Traceback\nConnectionError: refused\n")
    with pytest.raises(FedwardError, match=r"RAY_ADDRESS: ConnectionError: refused$"):
        build_config({"model.name": "nin"})
