"""Choosing the scale, the bias and the codes of each row, from that row alone, in NumPy."""

import numpy as np

from jaxops._base.row_codes import SPARE_BITS, RowCodec

# Candidate margins (below, above) by which the codes' range is narrower than the row's, in units of
# a quantization step. A margin makes every step finer. Because it is under half a step, the clipped
# extremes are still no further from a code than any other element may be.
_MARGINS = np.array([(0, 0), (0.45, 0), (0, 0.45), (0.45, 0.45), (0.2, 0.2)])


def encode_rows(block: np.ndarray, codec: RowCodec, out: np.ndarray) -> None:
    """Write the bytes of a matrix of finite rows, whose dtype is that of the codec's scales."""
    scale, bias = _fit(block, codec.bits) if codec.width else np.zeros((2, len(block), 1))
    lowest, divisor = -(2 ** (codec.bits - 1)), np.where(scale > 0, scale, 1)
    with np.errstate(over="ignore", under="ignore"):
        steps = (block - bias) / divisor * -lowest
    codes = np.rint(steps, out=steps).clip(lowest, -lowest - 1).astype(np.int8).view(np.uint8)
    if codec.bits == 8:
        out[:, : codec.scale_start] = codes
    else:
        out[:, : codec.scale_start] = codes[:, ::2] & 15
        out[:, : codec.width // 2] |= codes[:, 1::2] << 4
    floats = np.hstack([scale, bias]).astype(codec.scale_dtype.newbyteorder("<"))
    out[:, codec.scale_start :] = floats.view(np.uint8)


def _fit(block: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the bias of each row, as columns. Values are halved to avoid overflow."""
    steps, largest = 2**bits - 1, np.finfo(block.dtype).max
    low, high = block.min(1, keepdims=True), block.max(1, keepdims=True)
    with np.errstate(over="ignore", under="ignore"):
        radius = high / 2 - low / 2
        positions = (block / 2 - low / 2) / np.where(radius > 0, radius, 1) * steps
        below, above = _best_margins(positions, steps).T[..., None]
        wanted = (radius * ((steps - below - above) * (steps + 1) / steps**2)).astype(block.dtype)
        # Rounded towards zero, so that no code is above the range, where it might overflow.
        unsigned = np.minimum(wanted, largest).view(f"u{block.itemsize}")
        scale = (unsigned >> SPARE_BITS << SPARE_BITS).view(block.dtype)
        from_low = low + radius * (2 * below / steps) + scale
        centred = low + radius + scale / (steps + 1)  # for a row that spans nearly all the floats
        bias = np.where(wanted > largest, centred, from_low).astype(block.dtype)
    bias[abs(bias) < np.finfo(block.dtype).tiny] = 0  # as XLA would read it
    return scale, np.minimum(bias, high)


def _best_margins(positions: np.ndarray, steps: int) -> np.ndarray:
    """For each row of positions from 0 to ``steps``, the margins with the least squared error."""
    errors = []
    for below, above in _MARGINS.tolist():
        step = (steps - below - above) / steps
        misses = (positions - below) / step
        misses -= np.rint(misses)
        errors.append(np.square(misses, out=misses).sum(1) * step**2)
    return _MARGINS[np.argmin(errors, 0)]
