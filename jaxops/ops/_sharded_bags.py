"""Bags whose ids are split over a mesh. Each device looks its own ids up, and gets its own bags."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import pooling
from jaxops._base.codecs import Codec
from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.ragged import clean_offsets, mask_spoiled
from jaxops._base.rows import masked, per_row, without_padding
from jaxops._jax import sharding
from jaxops._jax.pytrees import PyTree
from jaxops.primitives.add_rows import add_to_zeros
from jaxops.primitives.embedding import embedding_p, goes_to_owners
from jaxops.primitives.embedding_bag import embedding_bag_p


def pool_bags(
    ids: jax.Array, table: jax.Array, offsets: jax.Array | None, *rest: PyTree, **options: PyTree
) -> jax.Array:
    """`embedding_bag_p`, with its bags split as the ids are, if their number allows."""
    pool, operands = partial(embedding_bag_p, **options), (ids, table, offsets, *rest)
    if not any(sharding.spec(ids)):
        return pool(*operands)
    pooled, axis = jax.eval_shape(pool, *operands), sharding.spec(ids)[0]
    if not sharding.divides(ids, axis, pooled.shape[0]):
        return pool(*operands)
    is_by_device = goes_to_owners(ids, table) if offsets is None else options["mode"] != "max"
    if is_by_device and jnp.issubdtype(pooled.dtype, jnp.inexact):
        return _pooled_lookups(ids, table, offsets, *rest, **options)
    columns = sharding.without(sharding.spec(pooled)[1:], (axis,))
    return sharding.reshard(pool(*operands), (axis, *columns))


def _pooled_lookups(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: Codec | None,
    *,
    mode: str,
    padding_idx: int,
) -> jax.Array:
    """`embedding_bag_p` as a lookup, which goes to the owners of the rows, and then the pooling."""
    ids = without_padding(saturate_to_int32(ids), padding_idx)
    if offsets is not None:
        bag = _bag_of_each_id(ids, offsets)
        ids = jnp.where(bag >= 0, ids, -1)
    found = embedding_p(ids, table, codec, padding_idx=-1, nan_past_end=True)
    counted = ids >= 0
    rows = pooling.weigh(found, weights, counted)
    if offsets is None:
        total = _first_maximum(rows, counted) if mode == "max" else rows.sum(1)
        return pooling.finish(total, counted.sum(1, dtype=jnp.int32), mode).astype(found.dtype)

    def sum_by_bag(x: jax.Array) -> jax.Array:
        """A bag's ids need not all be on the device that gets the bag."""
        shape = (offsets.size - 1, *x.shape[1:])
        zeros = jnp.zeros(shape, x.dtype, out_sharding=jax.typeof(x).sharding)
        return add_to_zeros(zeros, jnp.where(counted, bag, -1), x)

    pooled = pooling.finish(sum_by_bag(rows), sum_by_bag(counted.astype(jnp.int32)), mode)
    return mask_spoiled(pooled.astype(found.dtype), offsets, ids.size)


def _bag_of_each_id(ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """It is -1 for an id that no bag has."""
    (axis,) = sharding.spec(ids)

    def of_own_ids(offsets: jax.Array) -> jax.Array:
        count = ids.size // lax.axis_size(axis)
        positions = lax.axis_index(axis) * count + jnp.arange(count, dtype=jnp.int32)
        bag = jnp.searchsorted(clean_offsets(offsets, ids.size), positions, side="right") - 1
        return jnp.where(bag < offsets.size - 1, bag, -1).astype(jnp.int32)

    return sharding.per_shard(of_own_ids, sharding.mesh_of(ids), (jax.P(),), jax.P(axis))(offsets)


def _first_maximum(rows: jax.Array, counted: jax.Array) -> jax.Array:
    """Along the second axis. Only the first takes the gradient."""
    fixed = masked(counted, lax.stop_gradient(rows), pooling.lowest(rows.dtype))
    wins = (fixed == fixed.max(1, keepdims=True)) | (fixed != fixed)
    wins &= per_row(counted, rows.ndim)
    return jnp.where(wins & (wins.cumsum(1) == 1), rows, 0).sum(1)
