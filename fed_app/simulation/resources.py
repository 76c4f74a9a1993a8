"""Finds the GPUs of this machine or of a Ray cluster, and divides them among the workers."""

import math
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from fed_app.config.devices import prefers_cpu
from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError

# An upper estimate of the GPU memory of a worker.
WORKER_GPU_BYTES = 4 << 30
# Ray does not report a GPU's memory, so a cluster's GPUs are assumed to have 16 GiB.
CLUSTER_GPU_SHARE = 0.25
_CLUSTER_QUERY = "import ray; ray.init(); print(int(ray.cluster_resources().get('GPU', 0)))"


def get_local_gpu_memory(scenarios: Sequence[Scenario]) -> list[int]:
    """Return the memory of each visible GPU in bytes, or [] if no scenario may use a GPU."""
    if all(scenario.device == "cpu" for scenario in scenarios) or not shutil.which("nvidia-smi"):
        return []  # Avoids importing PyTorch.
    import torch

    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [torch.cuda.get_device_properties(index).total_memory for index in indices]


def limit_worker_count(count: int, scenarios: Sequence[Scenario], gpu_bytes: Sequence[int]) -> int:
    """Reduce `count` to the number of workers that fit into GPUs of `gpu_bytes`."""
    if not gpu_bytes or all(map(prefers_cpu, scenarios)):
        return count
    # The server's evaluation needs the memory of one worker.
    return min(count, max(min(gpu_bytes) // WORKER_GPU_BYTES - 1, 1) * len(gpu_bytes))


def compute_gpu_share(worker_count: int, gpu_count: int) -> float:
    """Return each worker's fraction of a GPU, rounded down so that the fractions fit."""
    return math.floor(1000 / math.ceil(worker_count / gpu_count)) / 1000


def count_cluster_gpus(scenarios: Sequence[Scenario], environment: Mapping[str, str] | None) -> int:
    """Return the GPU count of the cluster at `RAY_ADDRESS`, or 0 if no scenario needs a GPU."""
    if all(map(prefers_cpu, scenarios)):
        return 0
    # A subprocess, since `ray.init` reads `environment` and installs signal handlers.
    command = [sys.executable, "-P", "-c", _CLUSTER_QUERY]
    query = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if query.returncode:
        cause = query.stderr.strip().rpartition("\n")[2]
        raise FedwardError(f"Cannot connect to the Ray cluster at RAY_ADDRESS: {cause}")
    return int(query.stdout.split()[-1])
