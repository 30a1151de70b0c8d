"""Reading rows of a table. Its transpose is `add_rows`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base import checks
from jaxops._base.codecs import Codec, check_codes, decoded_type
from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.rows import gradient_rows, masked, without_padding
from jaxops._base.summation import Terms
from jaxops._jax.sharding import MeshAxes, per_shard, result_type, spec, without
from jaxops.primitives import add_rows, exchange
from jaxops.primitives.core import shards
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA
from jaxops.primitives.embedding_grad_sparse import gradient_slots
from jaxops.primitives.find_runs import plan_sums


def read_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """``table[rows]``, with zeros for a row out of range."""
    return embedding_p(rows, table, None, padding_idx=-1, nan_past_end=False)


def goes_to_owners(ids: jax.Array | ShapedArray, table: jax.Array | ShapedArray) -> bool:
    """Whether the devices that split a table's rows split these ids too."""
    axis = spec(table)[0]
    sizes_are_known = all(isinstance(size, int) for size in (ids.size, table.size))
    return axis is not None and axis in spec(ids) and sizes_are_known and ids.size * table.size > 0


def _embedding_abstract_eval(
    ids: ShapedArray,
    table: ShapedArray,
    codec: Codec | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
) -> ShapedArray:
    checks.check_integer("embedding", "ids", ids)
    checks.check_table("embedding", table, padding_idx)
    check_codes("embedding", table, codec)
    values = decoded_type(table, codec)
    axes = spec(ids) + without(spec(values)[1:], spec(ids))
    return result_type(table, ids.shape + values.shape[1:], values.dtype, axes, beside=ids)


def _embedding_reference(
    ids: jax.Array, table: jax.Array, codec: Codec, *, padding_idx: int, **_: bool
) -> jax.Array:
    """A quantized lookup, as a function that is linear in the dictionary."""
    rows = gradient_rows(ids, table.shape[0], padding_idx)
    return masked(rows < table.shape[0], codec.decode(read_rows(table, rows)))


def _embedding_transpose(
    ct: jax.Array,
    ids: jax.Array,
    table: ad.UndefinedPrimal,
    codec: None,
    *,
    padding_idx: int,
    **_: bool,
) -> tuple[None, jax.Array, None]:
    rows, value = gradient_slots(ids, ct, table.aval.shape[0], padding_idx)
    return None, add_rows.add_to_zeros(ad.zeros_like_aval(table.aval), rows, value), None


def _embedding_batch_rule(
    mapped: tuple[bool | None, ...], *operands: jax.Array | None, **params: int
) -> jax.Array | None:
    return None if any(jax.tree.leaves(mapped[1:])) else embedding_p(*operands, **params)


def _embedding_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    ids: jax.Array,
    table: jax.Array,
    codec: Codec | None,
    **params: int,
) -> jax.Array:
    """Unless the ids can go to their owners, each shard reads what it holds of all the ids."""
    row_axis, *columns = spec(decoded_type(table, codec))
    if goes_to_owners(ids, table):
        batch = without(spec(ids), tuple(columns))
        from_owners = partial(_read_from_owners, local, row_axis, params)
        in_specs = (P(*batch), P(*spec(table)), P())
        return per_shard(from_owners, mesh, in_specs, P(*batch, *columns))(ids, table, codec)
    batch = without(spec(ids), spec(table))

    def body(ids: jax.Array, table: jax.Array, codec: Codec | None) -> jax.Array:
        ids = shards.local_ids(ids, table.shape[0], row_axis, params["padding_idx"])
        found = local(ids, table, codec, **params | {"padding_idx": -1})
        return shards.combine(found, row_axis)

    in_specs = (P(*batch), P(*spec(table)), P())
    return per_shard(body, mesh, in_specs, P(*batch, *columns))(ids, table, codec)


def _read_from_owners(
    local: Callable[..., jax.Array],
    axis: MeshAxes,
    params: dict[str, int],
    ids: jax.Array,
    table: jax.Array,
    codec: Codec | None,
) -> jax.Array:
    """Fetch each distinct row of this device's ids once, and look the ids up among those."""
    shard_height = table.shape[0]
    flat = without_padding(saturate_to_int32(ids), params["padding_idx"]).ravel()
    rows, summation = plan_sums(flat, Terms(flat), shard_height * lax.axis_size(axis), flat.size)

    def serve(own: "exchange.Round", found: jax.Array) -> jax.Array:
        answers = local(own.asked, table, codec, padding_idx=-1, nan_past_end=False)
        return own.reply(answers, found)

    values = decoded_type(table, codec)
    nothing = jnp.zeros((flat.size, *values.shape[1:]), values.dtype)
    found = exchange.in_rounds(rows, axis, shard_height, serve, nothing)
    # The run of an id that is past the table is past these rows.
    slots = jnp.where(flat >= 0, summation.run_of_each_slot(), -1).reshape(ids.shape)
    return local(slots, found, None, **params | {"padding_idx": -1})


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
