"""Reading an array that is to be quantized on the host, a few rows at a time."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._frontend.arguments import unwrapped
from jaxops._frontend.paddle_tensors import to_numpy
from jaxops.tables.weights import Quantized


def concrete_reals(op: str, name: str, x: object) -> jax.Array | np.ndarray:
    """Check that ``x`` is a concrete array of real numbers. A JAX array stays on its device."""
    x = unwrapped(x)
    if isinstance(x, Quantized):
        raise TypeError(f"{op}: {name} is quantized already: it is a {type(x).__name__}")
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{op}: {name} must be concrete, got a traced value. Call it outside jit.")
    array = x if isinstance(x, jax.Array) else to_numpy(x)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{op}: {name} must hold real numbers, got {array.dtype}")
    return array


def row_blocks(table: np.ndarray, dtype: np.dtype, size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Blocks of consecutive rows, of about ``size`` elements, as contiguous ``dtype`` matrices."""
    width = math.prod(table.shape[1:])
    count = max(size // max(width, 1), 1)
    for start in range(0, len(table), count):
        rows = slice(start, start + count)
        with np.errstate(over="ignore"):
            block = np.ascontiguousarray(table[rows], dtype)
        yield rows, block.reshape(len(block), width)


def check_finite(op: str, name: str, block: np.ndarray, first_row: int) -> None:
    if not (finite := np.isfinite(block)).all():
        row = int(finite.all(1).argmin())
        found = "NaN" if np.isnan(block[row]).any() else "infinity"
        raise ValueError(
            f"{op}: {name} must be finite in {block.dtype}, got {found} in row {first_row + row}"
        )
