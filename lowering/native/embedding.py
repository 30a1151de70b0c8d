"""Row lookup, decoding on the way if the table is quantized."""

import math

import jax
import numpy as np

from jaxops._base.codecs import Codec, covering_every_code, decoded_type
from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.row_codes import RowCodec
from jaxops._base.target import Target
from jaxops.lowering.native.runtime.bands import Band, fill, store
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.builder import Int, either, loop, minimum, where
from jaxops.lowering.native.runtime.decoding import decoder
from jaxops.lowering.native.runtime.launch import Matrix, Words, launch
from jaxops.lowering.native.runtime.processor import float_refusal


def refusal(ids: jax.Array, table: jax.Array, codec: Codec | None, **_: object) -> str | None:
    return float_refusal(codec.dtype) if isinstance(codec, RowCodec) else None


def _lookup_kernel(
    start: Int,
    stop: Int,
    padding: Buffer,
    ids: Buffer,
    table: Buffer,
    codec: Codec | None,
    blanks: Buffer,
    out: Buffer,
    *,
    width: int,
) -> None:
    padding_idx, values, whole_row = padding[0], decoder(table, codec), Band.row(width, out.dtype)
    for slot in loop(start, stop):
        row, next_row = ids[slot], ids[minimum(slot + values.lookahead(width), ids.size - 1)]
        with either(row.is_index_of(table.rows) & (row != padding_idx)) as (then, otherwise):
            with then:
                for band in whole_row.split(4 * whole_row.lanes):
                    values.prefetch(next_row, band)
                    store(out, slot, band, values.load(row, band))
            with otherwise:
                is_past_end = (row >= table.rows) & (row != padding_idx)
                fill(out, slot, whole_row, blanks.read(where(is_past_end, 1, 0)))


def embedding(
    ids: jax.Array,
    table: jax.Array,
    codec: Codec | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
    target: Target,
) -> jax.Array:
    values = decoded_type(table, codec)
    width, dtype = math.prod(values.shape[1:]), values.dtype
    # What an id reads if it names no row, and if it is past the end.
    blanks = np.array([0, past_end_value(dtype) if nan_past_end else 0], dtype)
    codec = covering_every_code(codec, nan_past_end)
    out = jax.ShapeDtypeStruct(ids.shape + values.shape[1:], dtype)
    return launch(
        _lookup_kernel,
        dict(width=width),
        (Words([padding_idx]), saturate_to_int32(ids), table, codec, blanks),
        (Matrix(out, ids.size),),
        items=ids.size,
        elements=ids.size * width,
        target=target,
    )[0]
