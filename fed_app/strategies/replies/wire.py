"""Zero-copy decoding and encoding of `.npy`, Flower's wire format for arrays."""

from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..arrays import Array


class MalformedError(ValueError):
    """Raised for an invalid reply. The error message becomes the verdict's `reason`."""


class InvalidValueError(MalformedError):
    """Raised for a reply with the expected structure but an invalid value, such as NaN."""


def encode_header(array: Array) -> bytes:
    """Return the `.npy` header for `array` in C order."""
    return _format_header(array.dtype, array.shape)


@lru_cache(maxsize=1024)
def _format_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    stream = BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream, fields)
    return stream.getvalue()


def encode_array(array: Array) -> bytes:
    """Serialize `array` in `.npy` format, copying its data once."""
    return b"".join([encode_header(array), array.ravel().data])


def decode_array(data: bytes) -> Array:
    """Return a read-only view of `data`. The header's shape never causes an allocation."""
    stream = BytesIO(data)
    try:
        version = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        values = np.frombuffer(data, dtype, offset=stream.tell())  # Raises for object dtypes.
        return values.reshape(shape, order="F" if fortran_order else "C")
    except Exception as error:  # Parsing an invalid header can raise any exception type.
        raise MalformedError("is not a plain NumPy array") from error
