"""Looking rows up and pooling them, without holding a row for every id."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.lowering import pooling
from jaxops.lowering.dequantize_log import dequantize_log
from jaxops.lowering.embedding import wanted
from jaxops.lowering.numerics import accumulator, missing, per_row, saturate
from jaxops.lowering.rows import masked, scatter_add, take
from jaxops.lowering.target import Target

# How many ids of one bag are summed in registers, by one fused loop.
_PIECE = 8


def ragged(
    ids: jax.Array, offsets: jax.Array | None, weights: jax.Array | None, padding_idx: int
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Flat int32 ids with -1 for those not counted, clean offsets, and flat weights."""
    if offsets is None:
        offsets = lax.iota(jnp.int32, ids.shape[0] + 1) * ids.shape[1]
    else:
        offsets = pooling.clean_offsets(offsets, ids.size)
    ids = saturate(ids).ravel()
    ids = jnp.where(wanted(ids, padding_idx), ids, -1)
    return ids, offsets, None if weights is None else weights.ravel()


def bag_of_each(ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """The bag that counts each id, or -1."""
    bag = pooling.segments(offsets, ids.size)
    return jnp.where((ids >= 0) & (bag < offsets.size - 1), bag, -1)


def weigh(rows: jax.Array, weights: jax.Array | None, counted: jax.Array) -> jax.Array:
    """Rows in the dtype of their sum, times their weights."""
    rows = rows.astype(accumulator(rows.dtype))
    if weights is None:
        return rows
    return rows * per_row(masked(counted, weights), rows.ndim).astype(rows.dtype)


def embedding_bag(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    dictionary: jax.Array | None,
    *,
    mode: str,
    padding_idx: int,
    target: Target,
) -> jax.Array:
    ids, offsets, weights = ragged(ids, offsets, weights, padding_idx)
    dtype, bags = (table if dictionary is None else dictionary).dtype, offsets.size - 1

    def read(ids: jax.Array, weights: jax.Array | None) -> jax.Array:
        rows = take(table, ids)
        if dictionary is not None:
            rows = dequantize_log(rows, dictionary, nan_past_end=True, target=target)
        return weigh(rows, weights, ids >= 0)

    if target.tuned_cpu and ids.size >= 2 * bags > 0:
        pooled, stray = _pool_in_pieces(read, ids, offsets, weights, table.shape[0], mode)
    else:
        bag = bag_of_each(ids, offsets)
        pooled = pooling.pool(read(ids, weights), bag, bags, mode)
        stray = pooling.sizes(jnp.where(ids >= table.shape[0], bag, -1), bags)
    return masked(stray == 0, pooled.astype(dtype), missing(dtype))


def _pool_in_pieces(
    read: Callable[[jax.Array, Any], jax.Array],
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    height: int,
    mode: str,
) -> tuple[jax.Array, jax.Array]:
    """The pooled rows, and how many ids of each bag are past the end of the table."""
    bags = offsets.size - 1
    size = min(_PIECE, ids.size // bags)
    first_piece = jnp.pad(lax.cumsum(-(-jnp.diff(offsets) // size)), (1, 0))
    bag = pooling.segments(first_piece, ids.size // size + bags)
    start = take(offsets, bag) + (lax.iota(jnp.int32, bag.size) - take(first_piece, bag)) * size
    where = start + lax.iota(jnp.int32, size)[:, None]
    members = jnp.where(where < take(offsets, bag + 1), take(ids, where), -1)
    scales = [None] * size if weights is None else list(take(weights, where))

    rows = [read(column, scale) for column, scale in zip(members, scales)]
    neutral = pooling.lowest(rows[0].dtype) if mode == "max" else 0
    rows = [masked(column >= 0, row, neutral) for column, row in zip(members, rows)]
    pieces = functools.reduce(lax.max if mode == "max" else lax.add, rows)
    slots = jnp.full((bags, *pieces.shape[1:]), neutral, pieces.dtype).at[bag]
    total = (slots.max if mode == "max" else slots.add)(pieces, mode="drop")

    def tally(flags: jax.Array) -> jax.Array:
        return scatter_add(jnp.zeros(bags, jnp.int32), bag, flags.sum(0, jnp.int32))

    return pooling.finish(total, tally(members >= 0), mode), tally(members >= height)
