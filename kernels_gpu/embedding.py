"""Row lookup, decoding on the way if the table is quantized."""

import math

import jax
import jax.numpy as jnp

from jaxops._base.codecs import Codec, covering_every_code, decoded_type
from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.rows import names_row
from jaxops.kernels_gpu.decoding import load_values
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix, count_refusal

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(ids: jax.Array, *tables: object, **params: object) -> str | None:
    return count_refusal(ids.size)


def read_tile(
    program: Program,
    table: Ref,
    codec: Codec | None,
    rows: jax.Array,
    columns: jax.Array,
    asked: jax.Array,
    nan_past_end: bool = True,
) -> jax.Array:
    """The rows that are ``asked`` for, and zeros for the others."""
    found = asked & (rows < table.shape[0])
    tile = load_values(program, table, codec, (rows, columns), found)
    zero = jnp.zeros((), tile.dtype)
    other = jnp.where(asked, past_end_value(tile.dtype), zero) if nan_past_end else zero
    return jnp.where(found, tile, other)


def embedding(
    ids: jax.Array,
    table: jax.Array,
    codec: Codec | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
    route: Route,
) -> jax.Array:
    values = decoded_type(table, codec)
    tiling = Tiling.of(ids.size, math.prod(values.shape[1:]))

    def kernel(program: Program, inputs: tuple[Ref, Ref, Codec | None], out: Ref) -> None:
        ids, table, codec = inputs
        slots = tiling.row_numbers(program.number)
        columns = tiling.column_numbers(program.number)
        inside = slots < tiling.height
        rows = program.load(ids, (slots,), inside, -1)
        asked = names_row(rows, padding_idx)
        tile = read_tile(program, table, codec, rows, columns, asked, nan_past_end)
        program.store(out, (slots, columns), tile, inside & (columns < tiling.width))

    codec = covering_every_code(codec, nan_past_end)
    inputs = (saturate_to_int32(ids).ravel(), as_matrix(table), codec)
    out = jax.ShapeDtypeStruct(tiling[:2], values.dtype)
    (rows,) = launch("embedding", kernel, tiling.programs, inputs, [out], route=route)
    return rows.reshape(ids.shape + values.shape[1:])
