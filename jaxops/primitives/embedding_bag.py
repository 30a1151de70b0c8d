"""Looking rows up and pooling them in one primitive."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._primitive import define
from jaxops._sharding import automatic, mesh_of, per_shard, result_type, spec, without
from jaxops.lowering import embedding_bag, pooling
from jaxops.lowering.embedding_bag import bag_of_each, ragged, weigh
from jaxops.lowering.numerics import accumulator
from jaxops.lowering.rows import masked
from jaxops.primitives import checks, shards
from jaxops.primitives.embedding import embedding_p

Optional = jax.Array | None


def _infer(
    ids: ShapedArray,
    table: ShapedArray,
    offsets: ShapedArray | None,
    weights: ShapedArray | None,
    dictionary: ShapedArray | None,
    *,
    mode: str,
    padding_idx: int,
) -> ShapedArray:
    op = "embedding_bag"
    checks.check_integer(op, "ids", ids)
    checks.check_table(op, table, padding_idx)
    dtype = checks.decoded_dtype(op, table, dictionary)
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
    axes = split + without(spec(table)[1:], split)
    return result_type(table, (bags, *table.shape[1:]), dtype, axes, beside=ids)


def _kind(dtype: Any) -> int:
    """0 for integers, 1 for floats and 2 for complex numbers."""
    return jnp.issubdtype(dtype, jnp.inexact) + jnp.issubdtype(dtype, jnp.complexfloating)


def _decompose(
    ids: jax.Array,
    table: jax.Array,
    offsets: Optional,
    weights: Optional,
    dictionary: Optional,
    *,
    mode: str,
    padding_idx: int,
) -> tuple[jax.Array, jax.Array, Callable[[jax.Array], jax.Array]]:
    """The operator as a lookup and a pooling: the ids that count, their rows, and the pooling."""
    ids, offsets, weights = ragged(ids, offsets, weights, padding_idx)
    bag = bag_of_each(ids, offsets)
    ids = jnp.where(bag >= 0, ids, -1)

    def pool(rows: jax.Array) -> jax.Array:
        weighed = weigh(rows, weights, bag >= 0)
        return pooling.pool(weighed, bag, offsets.size - 1, mode).astype(rows.dtype)

    return ids, embedding_p(ids, table, dictionary, padding_idx=-1, nan_past_end=False), pool


def _reference(*operands: Any, **params: Any) -> jax.Array:
    _, rows, pool = _decompose(*operands, **params)
    return pool(rows)


def sparse_gradient(
    ct: jax.Array, ids: jax.Array, table: jax.Array, *rest: Optional, **params: Any
) -> tuple[jax.Array, jax.Array]:
    """The table's cotangent as rows and values, one slot for each id."""
    height = table.shape[0]

    def gradient(ct: jax.Array, *operands: Any) -> tuple[jax.Array, jax.Array]:
        ids, found, pool = _decompose(*operands, **params)
        (value,) = jax.vjp(pool, found)[1](ct.astype(found.dtype))
        live = (ids >= 0) & (ids < height)
        return jnp.where(live, ids, height), value

    like = jax.typeof(table)
    types = (
        result_type(like, (ids.size,), jnp.dtype("int32"), beside=ct),
        result_type(
            like, (ids.size, *like.shape[1:]), like.dtype, (None, *spec(like)[1:]), beside=ct
        ),
    )
    return automatic(gradient, mesh_of(ct, ids, table), types)(ct, ids, table, *rest)


def _shard(
    local: Callable[..., Any], mesh: AbstractMesh, *operands: Any, mode: str, padding_idx: int
) -> jax.Array:
    ids, table, offsets, _, _ = operands
    row_axis, *columns = spec(table)
    bags = without(spec(ids)[:1], spec(table)) if offsets is None else (None,)

    def body(ids: Any, table: Any, offsets: Any, weights: Any, dictionary: Any) -> jax.Array:
        if row_axis is None:
            return local(
                ids, table, offsets, weights, dictionary, mode=mode, padding_idx=padding_idx
            )

        def sizes(ids: jax.Array, padding_idx: int) -> jax.Array:
            flat, cuts, _ = ragged(ids, offsets, None, padding_idx)
            return pooling.sizes(bag_of_each(flat, cuts), cuts.size - 1)

        own = shards.local_ids(ids, table.shape[0], row_axis, padding_idx)
        partial_mode = "max" if mode == "max" else "sum"
        part = local(own, table, offsets, weights, dictionary, mode=partial_mode, padding_idx=-1)
        wide = part.astype(accumulator(part.dtype))
        if mode == "max":
            wide = masked(sizes(own, -1) > 0, wide, pooling.lowest(wide.dtype))
            total = lax.all_gather(wide, row_axis).max(0)  # unlike pmax, this keeps NaN
        else:
            total = shards.combine(wide, row_axis)
        return pooling.finish(total, sizes(ids, padding_idx), mode).astype(part.dtype)

    specs = (P(*bags), P(*spec(table)), P(), P(*bags), P())
    return per_shard(body, mesh, specs, P(*bags, *columns))(*operands)


embedding_bag_p = define(
    "embedding_bag",
    infer=_infer,
    xla=embedding_bag.embedding_bag,
    kernel="pooling.embedding_bag",
    reference=_reference,
    shard=_shard,
)
