"""Decoding log-quantized codes."""

import jax

from jaxops._base.log_codes import LogCodec
from jaxops._base.target import Target
from jaxops.lowering.native.runtime.bands import Band, store
from jaxops.lowering.native.runtime.buffers import CACHE_LINE, Buffer
from jaxops.lowering.native.runtime.builder import Int, loop, minimum, where
from jaxops.lowering.native.runtime.decoding import decoder
from jaxops.lowering.native.runtime.launch import Matrix, launch

_MOST_COLUMNS = 64


def _decode_kernel(
    start: Int, stop: Int, codes: Buffer, codec: LogCodec, out: Buffer, *, columns: int
) -> None:
    values, lanes = decoder(codes, codec), CACHE_LINE // out.dtype.itemsize
    # The last item also takes the codes that are left over, in a band that overlaps its own.
    end = where(stop == codes.size // columns, codes.size, stop * columns)
    for column in loop(start * columns, end, columns):
        band = Band(columns, lanes, minimum(column, end - columns), columns)
        store(out, 0, band, values.load(0, band))


def dequantize_log(
    codes: jax.Array, codec: LogCodec, *, nan_past_end: bool, target: Target
) -> jax.Array:
    """All the codes are one long row, and each band of it is an item."""
    columns = min(_MOST_COLUMNS, 1 << codes.size.bit_length() - 1)
    out = jax.ShapeDtypeStruct(codes.shape, codec.dictionary.dtype)
    return launch(
        _decode_kernel,
        dict(columns=columns),
        (Matrix(codes, 1), codec.padded(nan_past_end)),
        (Matrix(out, 1),),
        items=codes.size // columns,
        elements=codes.size,
        target=target,
    )[0]
