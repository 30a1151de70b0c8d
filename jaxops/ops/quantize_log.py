"""Making log-quantized codes. This runs once for a table, in NumPy, a chunk at a time."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._frontend.arguments import unwrapped
from jaxops._frontend.input_types import ArrayInput
from jaxops._frontend.paddle_tensors import to_numpy
from jaxops.tables.codebooks import fitted_codebook, log2_codebook
from jaxops.tables.log_quantized import LogQuantized
from jaxops.tensor.dense_tensor import DenseTensor

_CHUNK_SIZE = 2**20


def quantize_log(x: ArrayInput | DenseTensor, *, method: str = "fitted") -> LogQuantized:
    """Encode an array in one byte for each element, with a float32 dictionary.

    Zeros stay zero. This reads the values of ``x``, so call it outside ``jit``.

    Args:
        x: A real array, with no NaN or infinity.
        method: ``"fitted"`` fits the 128 magnitudes to the data, for the least squared error.
            ``"log2"`` is PaddleSlim's method: it rounds to eighths of an octave and keeps the 128
            largest levels that occur.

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
    x = unwrapped(x)
    if isinstance(x, jax.core.Tracer):
        raise TypeError(
            "quantize_log: x must be concrete, got a traced value. Call it outside jit."
        )
    array = to_numpy(x)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"quantize_log: x must hold real numbers, got {array.dtype}")
    make_codebook = fitted_codebook if method == "fitted" else log2_codebook
    dictionary, encode = make_codebook(_chunks(array))
    codes, done = np.empty(array.size, np.uint8), 0
    for chunk in _chunks(array):
        sign = np.signbit(chunk).view(np.uint8) << 7
        codes[done : done + chunk.size] = encode(np.abs(chunk)) | sign
        done += chunk.size
    placement = x.sharding if isinstance(x, jax.Array) and x.committed else None
    placed = jax.device_put(codes.view(np.int8).reshape(array.shape), placement)
    return LogQuantized(placed, jnp.asarray(dictionary, jnp.float32))


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The elements in row-major order, as finite float32, without a copy of them all."""
    for original in np.nditer(
        array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_CHUNK_SIZE
    ):
        with np.errstate(over="ignore"):
            chunk = np.asarray(original, np.float32)
        if not np.isfinite(chunk).all():
            if np.isnan(chunk).any():
                raise ValueError("quantize_log: x must be finite, got NaN")
            raise ValueError("quantize_log: x must be finite in float32, got infinity")
        yield chunk
