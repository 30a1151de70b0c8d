"""Moving a stream's elements from the file to a device, with no second copy on the way."""

import math

import jax
import numpy as np

from jaxops._frontend.x64 import REMEDY
from jaxops._jax.host_memory import aligned_empty
from jaxops.paddle_files.reader import Reader, UnreadableError

# The number of 64-bit elements that are held at a time while they are narrowed.
_CHUNK = 2**18


def read_elements(reader: Reader, dtype: np.dtype, shape: tuple[int, ...]) -> jax.Array:
    """The next elements of the file. Without x64, those of 64 bits are narrowed if they fit."""
    count = math.prod(shape)
    reader.require(count * dtype.itemsize, "the elements")
    elements = aligned_empty((count,), jax.dtypes.canonicalize_dtype(dtype))
    if elements.dtype == dtype:
        _fill(reader, elements)
    else:
        for start in range(0, count, _CHUNK):
            wide = np.empty(min(_CHUNK, count - start), dtype)
            _fill(reader, wide)
            elements[start : start + _CHUNK] = _narrowed(wide, elements.dtype)
    if dtype == np.bool_ and elements.view(np.uint8).max(initial=0) > 1:
        raise UnreadableError("it is damaged: a bool is neither 0 nor 1")
    return jax.device_put(elements.reshape(shape), may_alias=True)


def _fill(reader: Reader, array: np.ndarray) -> None:
    if reader.file.readinto(array.view(np.uint8).data) != array.nbytes:
        raise UnreadableError("it became shorter while it was read")


def _narrowed(wide: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may be rounded, but no integer wraps and no finite number becomes infinite."""
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
    is_lost = narrow != wide if dtype.kind == "i" else np.isfinite(narrow) != np.isfinite(wide)
    if is_lost.any():
        raise UnreadableError(f"it holds {wide[is_lost][0]}, which does not fit {dtype}. {REMEDY}")
    return narrow
