"""Pooling runs of rows: one program for each run and band of columns."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import pooling
from jaxops._base.dtypes import accumulator
from jaxops.kernels_gpu.embedding import read_tile
from jaxops.kernels_gpu.runtime.pallas import Program, Ref, launch
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix

# Rows loaded at once, and the most columns that one program pools.
_DEPTH = 8
_COLUMNS = 128


def pool(
    name: str,
    table: jax.Array,
    offsets: jax.Array,
    ids: jax.Array | None,
    weights: jax.Array | None,
    entries: jax.Array | None,
    mode: str,
    interpret: bool,
) -> jax.Array:
    """Without ``ids``, the items are the rows of ``table`` in order."""
    matrix, dtype = as_matrix(table), (table if entries is None else entries).dtype
    tiling = Tiling.of(offsets.size - 1, matrix.shape[1], _COLUMNS, rows=1)
    wide, neutral = accumulator(dtype), -jnp.inf if mode == "max" else 0

    def kernel(program: Program, inputs: tuple[Ref, ...], out: Ref) -> None:
        table, offsets, ids, weights, entries = inputs
        run, columns = tiling.band(program.number), tiling.column_numbers(program.number)
        start, end = (program.load(offsets, (i,), True) for i in (run, run + 1))

        def add(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            first, total, size = state
            items = (first + lax.iota(jnp.int32, _DEPTH))[:, None]
            inside = items < end
            rows = items if ids is None else program.load(ids, (items,), inside, -1)
            counted = inside & (rows >= 0)
            tile = read_tile(program, table, entries, rows, columns, counted).astype(wide)
            if weights is not None:
                tile *= program.load(weights, (items,), counted).astype(wide)
            if mode == "max":  # by selecting, because Triton's maximum drops NaN
                total = jnp.where(counted & ((tile > total) | (tile != tile)), tile, total)
            else:
                total += tile
            return first + _DEPTH, total, size + counted.astype(jnp.int32)

        empty = jnp.full((_DEPTH, tiling.columns), neutral, wide)
        state: tuple[jax.Array, ...] = (start, empty, jnp.zeros((_DEPTH, 1), jnp.int32))
        _, total, size = lax.while_loop(lambda state: state[0] < end, add, state)
        if mode == "max":
            has_nan = (total != total).astype(jnp.int32).max(0) > 0
            total = jnp.where(has_nan, jnp.nan, total.max(0))
        else:
            total = total.sum(0)
        pooled = pooling.finish(total[None], size.sum(0, jnp.int32), mode)
        program.store(
            out, (tiling.row_numbers(program.number), columns), pooled, columns < tiling.width
        )

    inputs, out = (matrix, offsets, ids, weights, entries), jax.ShapeDtypeStruct(tiling[:2], dtype)
    (pooled,) = launch(name, kernel, tiling.programs, inputs, [out], interpret=interpret, warps=2)
    return pooled.reshape(tiling.height, *table.shape[1:])
