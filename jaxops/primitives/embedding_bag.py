"""Looking rows up and pooling them in one primitive."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxops._base import checks, pooling
from jaxops._base.codecs import Codec, check_codes, decoded_type
from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._base.ragged import Bags, mask_spoiled
from jaxops._base.rows import is_live, masked
from jaxops._base.summation import Terms
from jaxops._jax.pytrees import PyTree
from jaxops._jax.sharding import automatic, mesh_of, per_shard, result_type, spec, without
from jaxops.primitives.core import shards
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA
from jaxops.primitives.embedding import embedding_p


def _embedding_bag_abstract_eval(
    ids: ShapedArray,
    table: ShapedArray,
    offsets: ShapedArray | None,
    weights: ShapedArray | None,
    codec: Codec | None,
    *,
    mode: str,
    padding_idx: int,
) -> ShapedArray:
    op = "embedding_bag"
    checks.check_integer(op, "ids", ids)
    checks.check_table(op, table, padding_idx)
    check_codes(op, table, codec)
    values = decoded_type(table, codec)
    dtype = values.dtype
    checks.check_poolable(op, dtype, mode)
    if ids.ndim != (2 if offsets is None else 1):
        raise ValueError(
            f"{op}: ids must be (bags, length) without offsets and flat with them, got shape "
            f"{ids.shape} {'without' if offsets is None else 'with'} offsets"
        )
    if offsets is not None:
        checks.check_offsets(op, offsets)
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(
            f"{op}: per_sample_weights must have the shape of ids, {ids.shape}, got {weights.shape}"
        )
    if weights is not None and _kind(weights.dtype) > _kind(dtype):
        raise TypeError(f"{op}: cannot weigh {dtype} rows by per_sample_weights of {weights.dtype}")
    bags, split = (ids.shape[0], spec(ids)[:1]) if offsets is None else (offsets.size - 1, (None,))
    axes = split + without(spec(values)[1:], split)
    return result_type(table, (bags, *values.shape[1:]), dtype, axes, beside=ids)


def _kind(dtype: DTypeLike) -> int:
    """0 for integers, 1 for floats and 2 for complex numbers."""
    return jnp.issubdtype(dtype, jnp.inexact) + jnp.issubdtype(dtype, jnp.complexfloating)


def _look_up(bags: Bags, table: jax.Array, codec: Codec | None) -> jax.Array:
    """A row for each id, which is zero if no bag counts it."""
    ids = jnp.where(bags.bag_of_id >= 0, bags.ids, -1)
    return embedding_p(ids, table, codec, padding_idx=-1, nan_past_end=False)


def _pool(bags: Bags, weights: jax.Array | None, mode: str, rows: jax.Array) -> jax.Array:
    flat_weights = None if weights is None else weights.ravel()
    weighed = pooling.weigh(rows, flat_weights, bags.bag_of_id >= 0)
    return pooling.pool(weighed, bags.bag_of_id, bags.size, mode).astype(rows.dtype)


def _embedding_bag_reference(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: Codec | None,
    *,
    mode: str,
    padding_idx: int,
) -> jax.Array:
    bags = Bags.of(ids, offsets, padding_idx)
    return _pool(bags, weights, mode, _look_up(bags, table, codec))


def sparse_gradient(
    ct: jax.Array,
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: None,
    *,
    mode: str,
    padding_idx: int,
) -> tuple[jax.Array, Terms]:
    """The table's cotangent, with one slot for each id: its rows, and their terms.

    Only a maximum needs a row for each id. In the other modes the ids of a bag share one. An id
    without a gradient has some row that is out of range.
    """
    height, wide = table.shape[0], accumulator_dtype(table.dtype)

    def gradient(
        ct: jax.Array,
        ids: jax.Array,
        table: jax.Array,
        offsets: jax.Array | None,
        weights: jax.Array | None,
    ) -> tuple[jax.Array, Terms]:
        bags = Bags.of(ids, offsets, padding_idx)
        live = (bags.bag_of_id >= 0) & is_live(bags.ids, height)
        rows = bags.ids if offsets is None else jnp.where(live, bags.ids, -1)
        if mode == "max":
            _, pullback = jax.vjp(partial(_pool, bags, weights, mode), _look_up(bags, table, None))
            return rows, Terms(*pullback(ct.astype(table.dtype)))
        shared = pooling.finish(ct.astype(wide), bags.lengths, mode).astype(table.dtype)
        factors = None if weights is None else masked(live, weights.ravel()).astype(wide)
        return rows, Terms(shared, bags.segment, factors)

    # On an explicit mesh, every device gets all the slots, and its own columns of the values.
    like = jax.typeof(table)
    whole = result_type(like, (ids.size,), jnp.dtype("int32"), beside=ct)
    values = result_type(like, ct.shape, like.dtype, (None, *spec(like)[1:]), beside=ct)
    terms: PyTree = [values]
    if mode != "max":
        terms += [whole, None if weights is None else whole]
    sharded = automatic(gradient, mesh_of(ct, ids, table), (whole, Terms(*terms)))
    return sharded(ct, ids, table, offsets, weights)


def _embedding_bag_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: Codec | None,
    *,
    mode: str,
    padding_idx: int,
) -> jax.Array:
    """Each shard pools the rows that it holds, and the partial results are combined."""
    values = decoded_type(table, codec)
    row_axis, *columns = spec(values)
    bags = without(spec(ids)[:1], spec(table)) if offsets is None else (None,)

    def body(
        ids: jax.Array,
        table: jax.Array,
        offsets: jax.Array | None,
        weights: jax.Array | None,
        codec: Codec | None,
    ) -> jax.Array:
        if row_axis is None:
            return local(ids, table, offsets, weights, codec, mode=mode, padding_idx=padding_idx)

        own = shards.local_ids(ids, table.shape[0], row_axis, padding_idx)
        partial_mode = "max" if mode == "max" else "sum"
        if mode != "max" and is_narrow_float(values.dtype):
            # A shard's sum must not be rounded to 16 bits before the others are added to it.
            own_bags = Bags.of(own, offsets, -1)
            counted = jnp.where(own_bags.bag_of_id >= 0, own_bags.ids, -1)
            rows = embedding_p(counted, table, codec, padding_idx=-1, nan_past_end=True)
            part = _pool(own_bags, weights, "sum", rows.astype(accumulator_dtype(values.dtype)))
            lengths = Bags.of(ids, offsets, padding_idx).lengths
            pooled = pooling.finish(shards.combine(part, row_axis), lengths, mode)
            return mask_spoiled(pooled.astype(values.dtype), offsets, ids.size)
        part = local(own, table, offsets, weights, codec, mode=partial_mode, padding_idx=-1)
        wide = part.astype(accumulator_dtype(part.dtype))
        if mode == "max":
            wide = masked(Bags.of(own, offsets, -1).lengths > 0, wide, pooling.lowest(wide.dtype))
            total = lax.all_gather(wide, row_axis).max(0)  # unlike pmax, this keeps NaN
        else:
            total = shards.combine(wide, row_axis)
        lengths = Bags.of(ids, offsets, padding_idx).lengths
        return mask_spoiled(
            pooling.finish(total, lengths, mode).astype(part.dtype), offsets, ids.size
        )

    specs = (P(*bags), P(*spec(table)), P(), P(*bags), P())
    return per_shard(body, mesh, specs, P(*bags, *columns))(ids, table, offsets, weights, codec)


embedding_bag_p = define(
    "embedding_bag",
    abstract_eval=_embedding_bag_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    reference=_embedding_bag_reference,
    shard=_embedding_bag_shard_rule,
)
