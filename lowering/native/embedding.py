"""Row lookup, decoding on the way if the table is quantized."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.log_codes import padded_dictionary
from jaxops._base.target import Target
from jaxops.lowering.native.runtime.bands import band_maker, decode, load, repeat, store
from jaxops.lowering.native.runtime.buffers import Buffer, prefetch_row
from jaxops.lowering.native.runtime.launch import Matrix, Words, launch
from jaxops.lowering.native.runtime.vectors import Banding

# How many ids ahead a row is fetched.
LOOKAHEAD = 16


def _lookup_kernel(banding: Banding) -> Callable[..., None]:
    band_at, lanes = band_maker(banding), banding.lanes

    def kernel(
        start: int,
        stop: int,
        padding: Buffer,
        ids: Buffer,
        table: Buffer,
        entries: Buffer,
        blanks: Buffer,
        out: Buffer,
    ) -> None:
        padding_idx = padding[0]
        for slot in range(start, stop):
            if slot + LOOKAHEAD < ids.size:
                prefetch_row(table, ids[slot + LOOKAHEAD])
            row = ids[slot]
            for column in range(0, table.width, lanes):
                band = band_at(column)
                if row < 0 or row == padding_idx:
                    found = repeat(blanks, 0, band)
                elif row >= table.rows:
                    found = repeat(blanks, 1, band)
                else:
                    found = decode(load(table, row, band), entries)
                store(out, slot, band, found)

    return kernel


def embedding(
    ids: jax.Array,
    table: jax.Array,
    dictionary: jax.Array | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
    target: Target,
) -> jax.Array:
    width, dtype = math.prod(table.shape[1:]), (table if dictionary is None else dictionary).dtype
    # What an id reads if it names no row, and if it is past the end.
    blanks = np.array([0, past_end_value(dtype) if nan_past_end else 0], dtype)
    entries = None if dictionary is None else padded_dictionary(dictionary, nan_past_end)
    out = jax.ShapeDtypeStruct(ids.shape + table.shape[1:], dtype)
    return launch(
        _lookup_kernel,
        (Banding.of(width),),
        (Words([padding_idx]), saturate_to_int32(ids), table, entries, blanks),
        (Matrix(out, ids.size),),
        items=ids.size,
        elements=ids.size * width,
        target=target,
    )[0]
