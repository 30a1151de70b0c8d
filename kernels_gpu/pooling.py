"""Pooling segments of rows: one program for each segment and band of columns."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import pooling
from jaxops._base.codecs import Codec, covering_every_code, decoded_type
from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import names_row
from jaxops.kernels_gpu.embedding import read_tile
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix

_DEPTH = 8  # How many rows are loaded at once.
_COLUMNS = 128  # The most that one program pools.
_WARPS = 1


class _Inputs(NamedTuple):
    table: Ref
    offsets: Ref | None
    ids: Ref | None
    weights: Ref | None
    codec: Codec | None


def pool(
    name: str,
    table: jax.Array,
    offsets: jax.Array | None,
    *,
    ids: jax.Array | None = None,
    weights: jax.Array | None = None,
    codec: Codec | None = None,
    padding_idx: int = -1,
    mode: str,
    route: Route,
) -> jax.Array:
    """One row for each segment of items.

    Args:
        name: The kernel's name.
        table: The rows.
        offsets: Offsets into the items, in which -1 makes the segments on both sides NaN. Without
            them, each row of ``ids`` is a segment.
        ids: The int32 row of each item. Without them, the items are the rows of ``table``.
        weights: A factor for each item.
        codec: How to decode the rows, if they are codes.
        padding_idx: An id that does not count, or -1.
        mode: How to pool.
        route: How the kernel gets to the GPU.
    """
    values = decoded_type(table, codec)
    if offsets is None:
        assert ids is not None
        segments, length = ids.shape
    else:
        segments = offsets.size - 1
    tiling = Tiling.of(segments, math.prod(values.shape[1:]), _COLUMNS, rows=1)
    wide = accumulator_dtype(values.dtype)
    neutral = -jnp.inf if mode == "max" else 0

    def kernel(program: Program, inputs: _Inputs, out: Ref) -> None:
        segment = tiling.band(program.number)
        columns = tiling.column_numbers(program.number)
        if inputs.offsets is None:
            start, end = segment * length, (segment + 1) * length
        else:
            start, end = (program.load(inputs.offsets, (i,), True) for i in (segment, segment + 1))
            is_spoiled = (start < 0) | (end < 0)
            end = jnp.where(is_spoiled, start, end)

        def add(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            first, total, size = state
            items = (first + lax.iota(jnp.int32, _DEPTH))[:, None]
            inside = items < end
            rows = items if inputs.ids is None else program.load(inputs.ids, (items,), inside, -1)
            counted = inside & names_row(rows, padding_idx)
            tile = read_tile(program, inputs.table, inputs.codec, rows, columns, counted)
            tile = tile.astype(wide)
            if inputs.weights is not None:
                tile *= program.load(inputs.weights, (items,), counted).astype(wide)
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
        if inputs.offsets is not None:
            pooled = jnp.where(is_spoiled, jnp.nan, pooled)
        index = (tiling.row_numbers(program.number), columns)
        program.store(out, index, pooled, columns < tiling.width)

    codec = covering_every_code(codec, nan_past_end=True)
    flat_ids, flat_weights = jax.tree.map(jnp.ravel, (ids, weights))
    inputs = _Inputs(as_matrix(table), offsets, flat_ids, flat_weights, codec)
    out = jax.ShapeDtypeStruct((segments, tiling.width), values.dtype)
    (pooled,) = launch(name, kernel, tiling.programs, inputs, [out], route=route, warps=_WARPS)
    return pooled.reshape(segments, *values.shape[1:])
