"""The global model's arrays and the role of each."""

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from .arrays import Array

# The largest accepted array norm. Its square is finite in float32.
MAX_NORM = 1e15

_MEAN_NAME = re.compile(r"(running|moving)_mean(:\d+)?$|batch_stats.*mean$")
_RANGE_NAME = re.compile(r"(^|\.)(min|max)_val$|(fake_quant|activation_post_process)\.scale$")
_VARIANCE_NAME = re.compile(r"(running|moving)_var(iance)?(:\d+)?$|batch_stats.*var$")


class Role(IntEnum):
    """Only `WEIGHT` arrays are scored by detectors and combined by rules."""

    WEIGHT = 0
    RUNNING_MEAN = 1
    RUNNING_VARIANCE = 2
    INTEGER = 3
    CONSTANT = 4  # Empty, not exchanged, or a mask with infinities. Never updated.
    OBSERVED_RANGE = 5  # A quantization observer's minimum, maximum or scale.


class Layout:
    """The global model's arrays: the reference for validating replies and computing updates.

    `exchanged` holds the indices of the arrays that clients return, by default all indices.
    """

    def __init__(
        self,
        arrays: Sequence[Array],
        names: Sequence[str] | None = None,
        roles: Sequence[Role] | None = None,
        exchanged: Sequence[int] | None = None,
    ) -> None:
        if names is not None and len(names) != len(arrays):
            raise ValueError(f"layer_names has {len(names)} names for {len(arrays)} arrays")
        self.arrays = [np.asarray(array) for array in arrays]
        self.names = [str(i) for i in range(len(arrays))] if names is None else list(names)
        for name, array in zip(self.names, self.arrays, strict=True):
            if array.dtype.kind not in "fiub":
                raise ValueError(f"array {name} of the global model is {array.dtype}, not real")
            if not has_bounded_norm(array) and np.isnan(array).any():
                raise ValueError(f"array {name} of the global model holds NaN")
        self.roles = _infer_roles(self.arrays, self.names) if roles is None else list(roles)
        self.exchanged = list(range(len(arrays)) if exchanged is None else exchanged)
        for index in self.exchanged:
            if self.roles[index] is Role.CONSTANT and _is_infinite(self.arrays[index]):
                self.roles[index] = Role.OBSERVED_RANGE
        for index in set(range(len(arrays))).difference(self.exchanged):
            self.roles[index] = Role.CONSTANT
        self.trained = [i for i, role in enumerate(self.roles) if role is Role.WEIGHT]
        if not self.trained:
            raise ValueError(
                "the global model has no weights to measure updates from: "
                "give the strategy the initial model (initial_parameters or initial_arrays)"
            )

    def view_as_rows(self, index: int, values: Array) -> Array:
        """Return a view of the flat `values` of array `index`, with one row per output unit.

        The output axis is the first, unless only the last has the size of the following bias.
        """
        shape = np.atleast_2d(self.arrays[index]).shape
        bias_size = next((array.size for array in self.arrays[index + 1 :] if array.ndim == 1), 0)
        is_transposed = shape[0] != bias_size == shape[-1]
        return values.reshape(-1, shape[-1]).T if is_transposed else values.reshape(shape[0], -1)

    def cast_array(self, index: int, values: Array) -> Array:
        """Convert `values` to the shape and dtype of the model's array `index`."""
        reference = self.arrays[index]
        if values.dtype != reference.dtype:
            if reference.dtype.kind == "f":
                values = np.clip(
                    values, np.finfo(reference.dtype).min, np.finfo(reference.dtype).max
                )
            elif values.dtype.kind == "f":
                values = np.clip(
                    np.rint(values, dtype=float), *_get_integer_limits(reference.dtype)
                )
        return np.asarray(values, dtype=reference.dtype).reshape(reference.shape)


def get_working_dtype(array: Array) -> np.dtype[np.floating]:
    """Return the dtype of `array`, promoted to a float dtype of at least 32 bits."""
    return np.result_type(array.dtype, np.float32)


def has_bounded_norm(array: Array) -> bool:
    """Return whether the norm of `array` is finite and at most `MAX_NORM`."""
    flat = array if array.dtype.char in "fd" else array.astype(get_working_dtype(array))
    return bool(np.vdot(flat, flat) <= MAX_NORM**2)


def _get_integer_limits(dtype: np.dtype[np.integer]) -> tuple[float, float]:
    """Return the lowest and highest floats that convert to the integer or boolean `dtype`."""
    if dtype.kind == "b":
        return 0.0, 1.0
    return float(np.iinfo(dtype).min), float(np.floor(np.nextafter(np.iinfo(dtype).max + 1.0, 0)))


def _is_infinite(array: Array) -> bool:
    return bool(array.size and np.isinf(array.flat[0]) and np.isinf(array).all())


def _infer_roles(arrays: Sequence[Array], names: Sequence[str]) -> list[Role]:
    quantized = not any(array.dtype.kind == "f" for array in arrays)
    roles = []
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.kind != "f" and not quantized:
            roles.append(Role.INTEGER if array.size else Role.CONSTANT)
        elif not array.size or not has_bounded_norm(array):
            roles.append(Role.CONSTANT)
        elif _RANGE_NAME.search(name):
            roles.append(Role.OBSERVED_RANGE)
        elif _MEAN_NAME.search(name):
            roles.append(Role.RUNNING_MEAN)
        elif _VARIANCE_NAME.search(name):
            roles.append(Role.RUNNING_VARIANCE)
        else:
            roles.append(Role.WEIGHT)
    if all(name.isdigit() for name in names):
        for i in range(1, len(arrays)):
            if roles[i - 1] is roles[i] is Role.WEIGHT and _is_running_variance(arrays, i):
                roles[i - 1 : i + 1] = Role.RUNNING_MEAN, Role.RUNNING_VARIANCE
    return roles


def _is_running_variance(arrays: Sequence[Array], i: int) -> bool:
    """Return whether `arrays[i]` is a running variance in PyTorch's or Keras's array order."""
    variance = arrays[i]

    def has_same_shape(j: int) -> bool:
        inside = 0 <= j < len(arrays)
        return inside and arrays[j].shape == variance.shape and arrays[j].dtype.kind == "f"

    if variance.ndim != 1 or not has_same_shape(i - 1) or (variance < 0).any():
        return False
    if i + 1 < len(arrays) and arrays[i + 1].size == 1 and arrays[i + 1].dtype.kind in "iu":
        return True  # PyTorch's BatchNorm order: running mean, running variance, batch counter.
    # Keras's BatchNorm order: scale, offset, mean, variance. Two consecutive LayerNorms end with an
    # offset array instead, and an RMSNorm has no offset array.
    has_four_matching_arrays = (
        has_same_shape(i - 3) and has_same_shape(i - 2) and not has_same_shape(i + 1)
    )
    return has_four_matching_arrays and bool(variance.min() > 0 >= arrays[i - 2].min())
