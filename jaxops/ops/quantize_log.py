"""Making log-quantized codes. This runs once for a table, in NumPy, a few rows at a time."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._frontend.input_types import ArrayInput
from jaxops._jax.host_memory import aligned_empty
from jaxops.tables.blocks import check_finite, concrete_reals, row_blocks
from jaxops.tables.codebooks import fitted_codebook, log2_codebook
from jaxops.tables.log_quantized import LogQuantized
from jaxops.tensor.dense_tensor import DenseTensor

_BLOCK_SIZE = 2**20


def quantize_log(x: ArrayInput | DenseTensor, *, method: str = "fitted") -> LogQuantized:
    """Encode an array in one byte for each element, with a float32 dictionary.

    Zeros stay zero. This reads the values of ``x``, so call it outside ``jit``. For a table whose
    rows differ in scale, `quantize_rows` is closer.

    Args:
        x: A real array, with no NaN or infinity.
        method: ``"fitted"`` fits the 128 magnitudes to the data, for the least squared error of
            each row relative to its size. Its worst row is within 1.5 times that of ``"log2"``,
            which is PaddleSlim's method: round to eighths of an octave, and keep the 128 largest
            levels that occur.

    Returns:
        A `LogQuantized` whose codes have the shape and the placement of ``x``.

    Raises:
        TypeError: If ``x`` is traced, or does not hold real numbers.
        ValueError: If ``x`` is not finite in float32, or the method is unknown.

    Example:
        >>> table = jaxops.quantize_log([[0.0, -1.5], [0.25, 1.5]])
        >>> jaxops.dequantize_log(*table)
        Array([[ 0.  , -1.5 ],
               [ 0.25,  1.5 ]], dtype=float32)
    """
    if method not in ("fitted", "log2"):
        raise ValueError(f'quantize_log: method must be "fitted" or "log2", got {method!r}')
    x = concrete_reals("quantize_log", "x", x)
    array = np.asarray(x)

    def magnitudes() -> Iterator[np.ndarray]:
        return map(np.abs, _blocks(array))

    dictionary, encode = (fitted_codebook if method == "fitted" else log2_codebook)(magnitudes)
    codes, done = aligned_empty((array.size,), np.dtype("uint8")), 0
    for block in _blocks(array):
        sign = np.signbit(block).view(np.uint8) << 7
        codes[done : done + block.size] = (encode(np.abs(block)) | sign).ravel()
        done += block.size
    placement = x.sharding if isinstance(x, jax.Array) and x.committed else None
    placed = jax.device_put(codes.view(np.int8).reshape(array.shape), placement, may_alias=True)
    return LogQuantized(placed, jnp.asarray(dictionary, jnp.float32))


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The rows in order, as finite float32 matrices. Each block of a vector counts as one row."""
    for rows, block in row_blocks(np.atleast_1d(array), np.dtype("float32"), _BLOCK_SIZE):
        check_finite("quantize_log", "x", block, rows.start)
        yield block if array.ndim > 1 else block.reshape(1, -1)
