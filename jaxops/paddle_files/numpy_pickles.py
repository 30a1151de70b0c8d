"""NumPy's arrays and scalars, from the calls by which a pickle would have made them."""

import math
import re
from typing import Any

import numpy as np

from jaxops.paddle_files.arrays import is_possible_shape
from jaxops.paddle_files.reader import UnreadableError
from jaxops.paddle_files.unpickler import Call


def numpy_value(call: Call) -> np.ndarray | np.generic | None:
    """The array or scalar of numbers or text that ``call`` makes, or None if it makes none."""
    match call.name:
        case "numpy._core.multiarray._reconstruct":
            shape, dtype, is_fortran, data = call.state[-4:]
            return _array(data, dtype, shape, is_fortran)
        case "numpy._core.numeric._frombuffer":
            return _array_from_buffer(*call.args)
        case "numpy._core.multiarray.scalar":
            dtype, data = call.args
            array = _array(data, dtype, (), False)
            return None if array is None else array[()]
    return None


def _array_from_buffer(
    data: bytes | bytearray,
    dtype: Call,
    shape: tuple[int, ...],
    order: str,
    axes: tuple[int, ...] | None = None,
) -> np.ndarray | None:
    """An array of protocol 5, which Paddle takes on macOS where that is Python's default."""
    array = _array(bytes(memoryview(data)), dtype, shape, order == "F")
    return array.transpose(axes) if array is not None and order == "K" else array


def _array(
    data: Any, dtype_call: Call, shape: tuple[int, ...], is_fortran: bool
) -> np.ndarray | None:
    if (dtype := _plain_dtype(dtype_call)) is None:
        return None
    if isinstance(data, Call):
        data = encoded_bytes(data)
    if not is_possible_shape(shape, dtype):
        raise UnreadableError(f"it is damaged: an array has the shape {shape}")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise UnreadableError(
            f"it is damaged: an array of {dtype} and shape {shape} has {len(data):,} bytes"
        )
    array = np.empty(0)
    # Unlike `np.frombuffer`, this gives a writable array without copying the bytes.
    array.__setstate__((1, shape, dtype, is_fortran, data))  # type: ignore[arg-type]
    return array


def _plain_dtype(call: Call) -> np.dtype | None:
    """None for objects, records, times, empty text, and the dtypes of other packages."""
    code = call.args[0]
    if isinstance(code, type) or re.fullmatch(r"[OVMm]\d+|[SU]0", code):
        return None
    if not re.fullmatch(r"[biufcSU][1-9]\d*", code):
        raise UnreadableError(f"it is damaged: an array has the dtype {code!r}")
    return np.dtype(code).newbyteorder(call.state[1])


def encoded_bytes(call: Call) -> bytes | None:
    """Protocol 2 has no bytes, and writes them as text to be encoded. None for any other call."""
    match call.name, call.args:
        case "_codecs.encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "builtins.bytes", ():
            return b""
    return None
