"""Reading rows of a table. Its transpose is `add_rows`."""

from collections.abc import Callable

import jax
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base import checks
from jaxops._base.log_codes import decode
from jaxops._base.rows import gradient_rows, masked
from jaxops._jax.sharding import per_shard, result_type, spec, without
from jaxops.primitives import add_rows
from jaxops.primitives.core import shards
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA
from jaxops.primitives.embedding_grad_sparse import gradient_slots


def read_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """``table[rows]``, with zeros for a row out of range."""
    return embedding_p(rows, table, None, padding_idx=-1, nan_past_end=False)


def _embedding_abstract_eval(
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
    ids: jax.Array, table: jax.Array, dictionary: jax.Array, *, padding_idx: int, **_: bool
) -> jax.Array:
    """A quantized lookup, as a function that is linear in the dictionary."""
    rows = gradient_rows(ids, table.shape[0], padding_idx)
    return masked(rows < table.shape[0], decode(read_rows(table, rows), dictionary))


def _embedding_transpose(
    ct: jax.Array,
    ids: jax.Array,
    table: ad.UndefinedPrimal,
    dictionary: None,
    *,
    padding_idx: int,
    **_: bool,
) -> tuple[None, jax.Array, None]:
    rows, value = gradient_slots(ids, ct, table.aval.shape[0], padding_idx)
    return None, add_rows.add_to_zeros(ad.zeros_like_aval(table.aval), rows, value), None


def _embedding_batch_rule(
    mapped: tuple[bool | None, ...], *operands: jax.Array | None, **params: int
) -> jax.Array | None:
    return None if any(mapped[1:]) else embedding_p(*operands, **params)


def _embedding_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    ids: jax.Array,
    table: jax.Array,
    dictionary: jax.Array | None,
    **params: int,
) -> jax.Array:
    """Each shard reads the rows that it holds and zeros for the others, and these are summed."""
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
    abstract_eval=_embedding_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    linear=(1,),
    tangent_params=(("nan_past_end", False),),
    transpose=_embedding_transpose,
    reference=_embedding_reference,
    batch=_embedding_batch_rule,
    shard=_embedding_shard_rule,
)
