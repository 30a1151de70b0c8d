"""Making log-quantized codes. This runs once for a table, in NumPy, a chunk at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.log_codes import LEVELS
from jaxops.dense_tensor import unwrap
from jaxops.log_quantized import LogQuantized

_CHUNK = 2**20
# "fitted" bins magnitudes by their float32 bits less this many: 2,048 bins to an octave.
_DROPPED_BITS = 12
_LLOYD_ROUNDS = 1000
# "log2" counts eighths of an octave from here, below the smallest float32.
_LOWEST_EIGHTH = -8 * 150

# A dictionary, and a function from magnitudes to its indices.
Codebook = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]


def quantize_log(x: Any, *, method: str = "fitted") -> LogQuantized:
    """Encode an array in one byte for each element, with a float32 dictionary.

    Zeros stay zero. This reads the values of ``x``, so call it outside ``jit``.

    Args:
        x: A real array, with no NaN or infinity.
        method: ``"fitted"`` fits the 128 magnitudes to the data, for the least squared error.
            ``"log2"`` is PaddleSlim's method: it rounds to eighths of an octave and keeps the 128
            largest levels that occur.

    Example:
        >>> table = jaxops.quantize_log([[0.0, -1.5], [0.25, 1.5]])
        >>> jaxops.dequantize_log(*table)
        Array([[ 0.  , -1.5 ],
               [ 0.25,  1.5 ]], dtype=float32)
    """
    if method not in ("fitted", "log2"):
        raise ValueError(f'quantize_log: method must be "fitted" or "log2", got {method!r}')
    x = unwrap(x)
    if isinstance(x, jax.core.Tracer):
        raise TypeError(
            "quantize_log: x must be concrete, got a traced value. Call it outside jit."
        )
    array = np.asarray(x)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"quantize_log: x must hold real numbers, got {array.dtype}")
    dictionary, encode = (_fitted if method == "fitted" else _log2)(array)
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
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for original in np.nditer(array, flags, order="C", buffersize=_CHUNK):
        with np.errstate(over="ignore"):
            chunk = np.asarray(original, np.float32)
        if not np.isfinite(chunk).all():
            if np.isnan(chunk).any():
                raise ValueError("quantize_log: x must be finite, got NaN")
            raise ValueError("quantize_log: x must be finite in float32, got infinity")
        yield chunk


def _log2(array: np.ndarray) -> Codebook:
    def level(magnitudes: np.ndarray) -> np.ndarray:
        """Eighths of an octave above the lowest, which stands for zero."""
        with np.errstate(divide="ignore"):
            eighths = np.rint(8 * np.log2(magnitudes))
        return (np.clip(eighths, _LOWEST_EIGHTH, 8 * 128 - 1) - _LOWEST_EIGHTH).astype(np.intp)

    seen = np.zeros(8 * 128 - _LOWEST_EIGHTH, bool)
    seen[0] = array.size == 0
    for chunk in _chunks(array):
        seen[level(np.abs(chunk))] = True
    kept = np.flatnonzero(seen)[-LEVELS:]
    if seen[0]:
        kept[0] = 0
    index = np.zeros(seen.size, np.uint8)
    index[kept] = np.arange(kept.size)
    return np.where(kept > 0, np.exp2((kept + _LOWEST_EIGHTH) / 8), 0), lambda x: index[level(x)]


def _fitted(array: np.ndarray) -> Codebook:
    def bin_of(magnitudes: np.ndarray) -> np.ndarray:
        """Rounding up leaves zero alone in bin 0."""
        return (magnitudes.view(np.uint32) + (2**_DROPPED_BITS - 1)) >> _DROPPED_BITS

    counts, sums = np.zeros((2, 2 ** (31 - _DROPPED_BITS)))
    for magnitudes in map(np.abs, _chunks(array)):
        bins = bin_of(magnitudes).astype(np.intp)
        counts += np.bincount(bins, minlength=counts.size)
        sums += np.bincount(bins, magnitudes, minlength=counts.size)
    zeros = [0.0] if counts[0] or not array.size else []
    used = 1 + np.flatnonzero(counts[1:])
    means = sums[used] / counts[used]
    levels = np.concatenate([zeros, _fit_levels(means, counts[used], LEVELS - len(zeros))])
    index = np.zeros(counts.size, np.uint8)
    index[used] = np.searchsorted((levels[1:] + levels[:-1]) / 2, means)
    return np.pad(levels, (0, LEVELS - levels.size), "edge"), lambda x: index[bin_of(x)]


def _fit_levels(points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """At most ``count`` ascending levels with a small squared distance to the weighted points."""
    if points.size <= count:
        return points
    # The best spacing follows the cube root of the density. No point may claim two levels, so
    # cap each one's share, which frees the rest for the others.
    shares = np.cbrt(weights * np.gradient(points) ** 2)
    for _ in range(count):
        shares = np.minimum(shares, shares.sum() / count)
    reach = np.cumsum(shares)
    levels = np.unique(points[np.searchsorted(reach, (np.arange(count) + 0.5) * reach[-1] / count)])
    mass, moment = (np.concatenate([[0], np.cumsum(x)]) for x in (weights, weights * points))
    for _ in range(_LLOYD_ROUNDS):
        cuts = [0, *np.searchsorted(points, (levels[1:] + levels[:-1]) / 2), points.size]
        held = np.diff(mass[cuts])
        moved = np.divide(np.diff(moment[cuts]), held, out=levels.copy(), where=held > 0)
        if np.array_equal(moved, levels):
            break
        levels = moved
    return levels
