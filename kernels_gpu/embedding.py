"""Row lookup, decoding on the way if the table is quantized."""

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.log_codes import padded_dictionary
from jaxops._base.rows import names_row
from jaxops.kernels_gpu.dequantize_log import decode
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix, count_refusal

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(ids: jax.Array, *tables: jax.Array | None, **params: object) -> str | None:
    return count_refusal(ids.size)


def read_tile(
    program: Program,
    table: Ref,
    dictionary: Ref | None,
    rows: jax.Array,
    columns: jax.Array,
    asked: jax.Array,
    nan_past_end: bool = True,
) -> jax.Array:
    """The rows that are ``asked`` for, and zeros for the others."""
    height, width = table.shape
    found = asked & (rows < height)
    tile = program.load(table, (rows, columns), found & (columns < width))
    if dictionary is not None:
        tile = decode(program, tile, dictionary)
    zero = jnp.zeros((), tile.dtype)
    other = jnp.where(asked, past_end_value(tile.dtype), zero) if nan_past_end else zero
    return jnp.where(found, tile, other)


def embedding(
    ids: jax.Array,
    table: jax.Array,
    dictionary: jax.Array | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
    route: Route,
) -> jax.Array:
    matrix = as_matrix(table)
    tiling = Tiling.of(ids.size, matrix.shape[1])

    def kernel(program: Program, inputs: tuple[Ref, ...], out: Ref) -> None:
        ids, table, entries = inputs
        slots = tiling.row_numbers(program.number)
        columns = tiling.column_numbers(program.number)
        inside = slots < tiling.height
        rows = program.load(ids, (slots,), inside, -1)
        asked = names_row(rows, padding_idx)
        tile = read_tile(program, table, entries, rows, columns, asked, nan_past_end)
        program.store(out, (slots, columns), tile, inside & (columns < tiling.width))

    entries = None if dictionary is None else padded_dictionary(dictionary, nan_past_end)
    inputs = (saturate_to_int32(ids).ravel(), matrix, entries)
    out = jax.ShapeDtypeStruct(tiling[:2], (table if entries is None else entries).dtype)
    (rows,) = launch("embedding", kernel, tiling.programs, inputs, [out], route=route)
    return rows.reshape(ids.shape + table.shape[1:])
