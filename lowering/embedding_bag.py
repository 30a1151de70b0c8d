"""Looking rows up and pooling them, without holding a row for every id."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import pooling
from jaxops._base.codecs import Codec, decoded_type
from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.ragged import Bags, mask_spoiled, segments, sizes
from jaxops._base.rows import masked, names_row, scatter_add, take
from jaxops._base.target import Target
from jaxops.lowering.decoding import decode
from jaxops.lowering.embedding import embedding

# How many ids of one bag are summed in registers, by one fused loop.
_PIECE = 8


def embedding_bag(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: Codec | None,
    *,
    mode: str,
    padding_idx: int,
    target: Target,
) -> jax.Array:
    if offsets is None and not target.cpu:
        return _pool_fixed_length(ids, table, weights, codec, mode, padding_idx, target)
    flat = Bags.of(ids, offsets, padding_idx)
    ids, bag = flat.ids, flat.bag_of_id
    weights = None if weights is None else weights.ravel()
    dtype, bags = decoded_type(table, codec).dtype, flat.size

    def read(ids: jax.Array, weights: jax.Array | None) -> jax.Array:
        return pooling.weigh(decode(take(table, ids), codec), weights, ids >= 0)

    if target.plain_cpu and ids.size >= 2 * bags > 0:
        pooled, stray = _pool_in_pieces(read, ids, flat.offsets, weights, table.shape[0], mode)
    else:
        pooled = pooling.pool(read(ids, weights), bag, bags, mode)
        stray = sizes(jnp.where(ids >= table.shape[0], bag, -1), bags)
    pooled = masked(stray == 0, pooled.astype(dtype), past_end_value(dtype))
    return mask_spoiled(pooled, offsets, ids.size)


def _pool_fixed_length(
    ids: jax.Array,
    table: jax.Array,
    weights: jax.Array | None,
    codec: Codec | None,
    mode: str,
    padding_idx: int,
    target: Target,
) -> jax.Array:
    """A gather and a reduction, which a GPU runs as one launch and with no atomics."""
    ids = saturate_to_int32(ids)
    counted = names_row(ids, padding_idx)
    rows = embedding(ids, table, codec, padding_idx=padding_idx, nan_past_end=True, target=target)
    weighed = pooling.weigh(rows, weights, counted)
    if mode == "max":
        neutral = pooling.lowest(weighed.dtype)
        total = masked(counted, weighed, neutral).max(1, initial=neutral)
    else:
        total = weighed.sum(1, weighed.dtype)
    pooled = pooling.finish(total, counted.sum(1, jnp.int32), mode).astype(rows.dtype)
    if jnp.issubdtype(rows.dtype, jnp.floating):  # An id past the end has made its bag NaN.
        return pooled
    return masked((ids < table.shape[0]).all(1), pooled, past_end_value(rows.dtype))


def _pool_in_pieces(
    read: Callable[[jax.Array, jax.Array | None], jax.Array],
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
    bag = segments(first_piece, ids.size // size + bags)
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
