"""Runs a Ray worker in a process that may have imported NumPy and PyTorch already.

Ray limits a worker's threads through `OMP_NUM_THREADS`, which those libraries read only on import.
"""

import os
import runpy
import sys

import torch
from threadpoolctl import threadpool_limits

if __name__ == "__main__":
    thread_count = int(os.environ.setdefault("OMP_NUM_THREADS", "1"))
    threadpool_limits(thread_count)
    torch.set_num_threads(thread_count)
    # `--language` is meant for Ray's `setup_worker.py`, which `fork_server.py` replaces.
    sys.argv.remove("--language=PYTHON")
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)
