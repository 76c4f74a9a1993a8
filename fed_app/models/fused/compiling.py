"""Compiles kernels, and caches the machine code in the user's cache directory.

Numba's default cache key is the source file's path and modification time, and Flower unpacks the
app into a new directory for each run. The cache key here is a hash of the source code instead.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import torch
from llvmlite import binding
from numba.core import caching
from numba.core.runtime.nrt import rtsys

# SIMD lane count (samples per block): one float32 vector register, or two on ARM.
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def _compute_cache_directory() -> Path:
    """Return a directory keyed by source hash and CPU, so concurrent writes are identical."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    target = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), LANES
    build = hashlib.sha256(repr((sources, target, numba.__version__)).encode()).hexdigest()
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "fedward" / "kernels" / build[:16]


CACHE_DIRECTORY = _compute_cache_directory()


class _CacheLocator(caching.InTreeCacheLocator):
    def get_cache_path(self) -> str:
        return str(CACHE_DIRECTORY)

    def get_source_stamp(self) -> str:
        return CACHE_DIRECTORY.name


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [_CacheLocator]  # noqa: RUF012


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImplementation

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Initialize only Numba's runtime: the base method also imports all targets and SciPy.
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


def compile_kernel[Function: Callable[..., Any]](*arguments: Any) -> Callable[[Function], Function]:
    """Compile a function for one Numba signature, or load its cached machine code."""

    def compile_function(function: Function) -> Function:
        dispatcher: Any = numba.njit(error_model="numpy", nogil=True)(function)
        # If the cache directory is read-only, each process compiles without caching.
        with suppress(RuntimeError):
            dispatcher._cache = _Cache(function)
        dispatcher.compile(arguments)
        dispatcher.disable_compile()
        return cast(Function, dispatcher)

    return compile_function
