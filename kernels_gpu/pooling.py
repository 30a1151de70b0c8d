"""Pooling runs of rows: one program for each run and band of columns."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.kernels_gpu.embedding import embedding, read_tile
from jaxops.kernels_gpu.tiles import Tiling, as_matrix
from jaxops.kernels_gpu.triton import FLOATS, INTEGERS, Program, Ref, launch
from jaxops.lowering import pooling
from jaxops.lowering.dequantize_log import padded
from jaxops.lowering.embedding_bag import ragged
from jaxops.lowering.numerics import accumulator
from jaxops.lowering.sequence_pool import end_rows

DTYPES = FLOATS | INTEGERS

# Rows loaded at once, and the most columns that one program pools.
_DEPTH = 8
_COLUMNS = 128


def refusal(*operands: Any, **params: Any) -> str | None:
    """Takes the operands of either operator; only the rows or their dictionary can be floats."""
    rows = (operands[0],) if len(operands) == 2 else (operands[1], operands[4])
    if any(x is not None and x.dtype.name in FLOATS for x in rows):
        return None
    return "the kernel does not pool integers"


def embedding_bag(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    dictionary: jax.Array | None,
    *,
    mode: str,
    padding_idx: int,
    interpret: bool,
) -> jax.Array:
    ids, offsets, weights = ragged(ids, offsets, weights, padding_idx)
    entries = None if dictionary is None else padded(dictionary, nan_past_end=True)
    return _pool("embedding_bag", table, offsets, ids, weights, entries, mode, interpret)


def sequence_pool(x: jax.Array, offsets: jax.Array, *, mode: str, interpret: bool) -> jax.Array:
    offsets = pooling.clean_offsets(offsets, x.shape[0])
    if mode in ("first", "last"):
        rows = end_rows(offsets, mode)
        return embedding(rows, x, None, padding_idx=-1, nan_past_end=False, interpret=interpret)
    return _pool("sequence_pool", x, offsets, None, None, None, mode, interpret)


def _pool(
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
