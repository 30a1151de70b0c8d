"""Reading rows of a table, and its transpose: adding to them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._primitive import define
from jaxops._sharding import per_shard, result_type, spec, without
from jaxops.lowering import add_rows, embedding
from jaxops.lowering.dequantize_log import decode
from jaxops.lowering.numerics import saturate
from jaxops.lowering.rows import masked
from jaxops.primitives import checks, shards
from jaxops.primitives.embedding_grad_sparse import slots


def read_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """``table[rows]``, with zeros for a row out of range."""
    return embedding_p(rows, table, None, padding_idx=-1, nan_past_end=False)


def _embedding_infer(
    ids: ShapedArray,
    table: ShapedArray,
    dictionary: ShapedArray | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
) -> ShapedArray:
    checks.check_integer("embedding", "ids", ids)
    checks.check_table("embedding", table, padding_idx)
    dtype = checks.decoded_dtype("embedding", table, dictionary)
    axes = spec(ids) + without(spec(table)[1:], spec(ids))
    return result_type(table, ids.shape + table.shape[1:], dtype, axes, beside=ids)


def _embedding_reference(
    ids: jax.Array, table: jax.Array, dictionary: jax.Array, *, padding_idx: int, **_: Any
) -> jax.Array:
    """A quantized lookup, as a function that is linear in the dictionary."""
    rows = embedding.gradient_rows(ids, table.shape[0], padding_idx)
    return masked(rows < table.shape[0], decode(read_rows(table, rows), dictionary))


def _embedding_transpose(
    ct: jax.Array, ids: jax.Array, table: Any, dictionary: None, *, padding_idx: int, **_: Any
) -> tuple[None, jax.Array, None]:
    rows, value = slots(ids, ct, table.aval.shape[0], padding_idx)
    return None, add_rows_p(ad.zeros_like_aval(table.aval), rows, value, merged=False), None


def _embedding_batch(mapped: tuple[Any, ...], *operands: Any, **params: Any) -> jax.Array | None:
    return None if any(mapped[1:]) else embedding_p(*operands, **params)


def _embedding_shard(
    local: Callable[..., Any],
    mesh: AbstractMesh,
    ids: jax.Array,
    table: jax.Array,
    dictionary: jax.Array | None,
    **params: Any,
) -> jax.Array:
    row_axis, *columns = spec(table)
    batch = without(spec(ids), spec(table))
    # Where the same devices split the batch and the rows, each needs only its part of the sum.
    scatters = row_axis is not None and spec(ids)[:1] == (row_axis,) and table.dtype != bool
    result = (row_axis, *batch[1:]) if scatters else batch

    def body(ids: jax.Array, table: jax.Array, dictionary: jax.Array | None) -> jax.Array:
        ids = shards.local_ids(ids, table.shape[0], row_axis, params["padding_idx"])
        found = local(ids, table, dictionary, **params | {"padding_idx": -1})
        if scatters:
            return lax.psum_scatter(found, row_axis, tiled=True)
        return shards.combine(found, row_axis)

    in_specs = (P(*batch), P(*spec(table)), P())
    return per_shard(body, mesh, in_specs, P(*result, *columns))(ids, table, dictionary)


embedding_p = define(
    "embedding",
    infer=_embedding_infer,
    xla=embedding.embedding,
    kernel="embedding.embedding",
    linear=(1,),
    tangent_params=(("nan_past_end", False),),
    transpose=_embedding_transpose,
    reference=_embedding_reference,
    batch=_embedding_batch,
    shard=_embedding_shard,
)


def _add_rows_infer(
    table: ShapedArray, rows: ShapedArray, value: ShapedArray, *, merged: bool
) -> ShapedArray:
    if value.shape != rows.shape + table.shape[1:]:
        raise ValueError(
            f"add_rows: value must have shape {rows.shape + table.shape[1:]}, got {value.shape}"
        )
    return table.update(weak_type=False)


def _add_rows_transpose(
    ct: jax.Array, table: Any, rows: jax.Array, value: Any, *, merged: bool
) -> tuple[jax.Array, None, jax.Array | None]:
    if not ad.is_undefined_primal(value):
        return ct, None, None
    found = read_rows(ct, rows)
    if not jnp.issubdtype(value.aval.dtype, jnp.complexfloating):
        found = found.real
    return ct, None, found.astype(value.aval.dtype)


def _add_rows_shard(
    local: Callable[..., Any],
    mesh: AbstractMesh,
    table: jax.Array,
    rows: jax.Array,
    value: jax.Array,
    *,
    merged: bool,
) -> jax.Array:
    row_axis, *columns = spec(table)

    def body(table: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
        rows = shards.local_rows(saturate(rows), table.shape[0], row_axis)
        return local(table, rows, value, merged=merged)

    whole = P(*spec(table))
    return per_shard(body, mesh, (whole, P(), P(None, *columns)), whole)(table, rows, value)


# `merged` promises that the rows in range are distinct.
add_rows_p = define(
    "add_rows",
    infer=_add_rows_infer,
    xla=add_rows.add_rows,
    kernel="add_rows.add_rows",
    linear=(0, 2),
    transpose=_add_rows_transpose,
    shard=_add_rows_shard,
)
