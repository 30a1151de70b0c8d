"""Adding row-sparse values to a table. Its transpose is `embedding`.

Two parameters are promises that spare an implementation some work. ``merged`` says that the rows
in range are distinct. ``onto_zeros`` says that the table is zero, so that duplicates may be added
to it one at a time. Otherwise they must be summed first, or a large entry would round each away.

The optional ``levels`` says that the table is a flattened stack of so many tables.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.dtypes import accumulator_dtype, saturate_to_int32
from jaxops._jax.extending import MaybeLinear
from jaxops._jax.sharding import per_shard, spec
from jaxops.primitives import embedding, exchange, merge_selected_rows
from jaxops.primitives.core import shards
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA


def add_to_zeros(zeros: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
    """The dense form of rows that may repeat, typed and placed like ``zeros``."""
    return add_rows_p(zeros, rows, value, merged=False, onto_zeros=True)


def _add_rows_abstract_eval(
    table: ShapedArray, rows: ShapedArray, value: ShapedArray, **_: bool
) -> ShapedArray:
    if value.shape != rows.shape + table.shape[1:]:
        raise ValueError(
            f"add_rows: value must have shape {rows.shape + table.shape[1:]}, got {value.shape}"
        )
    return table.update(weak_type=False)


def _add_rows_transpose(
    ct: jax.Array, table: MaybeLinear, rows: jax.Array, value: MaybeLinear, **_: bool
) -> tuple[jax.Array, None, jax.Array | None]:
    if not isinstance(value, ad.UndefinedPrimal):
        return ct, None, None
    found = embedding.read_rows(ct, rows)
    if not jnp.issubdtype(value.aval.dtype, jnp.complexfloating):
        found = found.real
    return ct, None, found.astype(value.aval.dtype)


def _add_rows_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    table: jax.Array,
    rows: jax.Array,
    value: jax.Array,
    **params: bool,
) -> jax.Array:
    """Unless the slots can go to their owners, every shard sees all, and adds those of its rows."""
    row_axis, *columns = spec(table)
    whole = P(*spec(table))

    def to_owners(table: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
        rows, height = saturate_to_int32(rows), table.shape[0] * lax.axis_size(row_axis)
        wide = value.astype(accumulator_dtype(table.dtype))
        distinct, sums, _ = merge_selected_rows.sum_duplicates(rows, wide, height)

        def serve(own: exchange.Round, table: jax.Array) -> jax.Array:
            return local(table, own.asked, own.send(sums), **params | {"merged": False})

        return exchange.in_rounds(distinct, row_axis, table.shape[0], serve, table)

    if embedding.goes_to_owners(rows, table):
        return per_shard(to_owners, mesh, (whole, P(row_axis), whole), whole)(table, rows, value)

    def body(table: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
        rows = shards.local_rows(saturate_to_int32(rows), table.shape[0], row_axis)
        return local(table, rows, value, **params)

    return per_shard(body, mesh, (whole, P(), P(None, *columns)), whole)(table, rows, value)


add_rows_p = define(
    "add_rows",
    abstract_eval=_add_rows_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    linear=(0, 2),
    transpose=_add_rows_transpose,
    shard=_add_rows_shard_rule,
)
