"""Running on codes the equations that were traced on the table that those stand for."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxops._base.codecs import Codec
from jaxops._base.log_codes import LogCodec
from jaxops._base.rows import masked
from jaxops._jax import jaxprs, primitives, sharding
from jaxops._jax.jaxprs import array_type
from jaxops._jax.pytrees import PyTree
from jaxops.lookups import equations
from jaxops.lookups.equations import Casts
from jaxops.primitives.dequantize_log import dequantize_log_p
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p
from jaxops.tables.row_quantized import RowQuantized


def decode_whole(table: jax.Array, codec: Codec | None) -> jax.Array:
    if isinstance(codec, LogCodec):
        return dequantize_log_p(table, codec, nan_past_end=True)
    return table if codec is None else RowQuantized.tree_unflatten(codec, [table]).to_dense()


def pass_on(eqn: JaxprEqn, codes: jax.Array, codec: Codec) -> tuple[jax.Array, Codec]:
    """Run an equation that leaves the values as they are. Of a placement, only the rows' counts."""
    result = array_type(eqn.outvars[0])
    if eqn.primitive is primitives.sharding_constraint_p:
        return codes, codec
    if eqn.primitive is primitives.reshard_p:
        with jaxprs.at_source_of(eqn):
            codes = sharding.split_like(codes, result, sharding.spec(result)[:1])
            return codes, jax.tree.map(lambda x: sharding.split_like(x, result, ()), codec)
    if eqn.primitive is primitives.pvary_p:
        return sharding.vary_over(codes, sharding.varying(result)), codec
    return jax.tree.map(lambda x: jaxprs.rebind(eqn, [x])[0], (codes, codec))


def read(codec: Codec, eqn: JaxprEqn, casts: Casts, *operands: jax.Array) -> jax.Array:
    """The result of an equation that has a `LookupRule`, given codes in the place of its table."""
    if eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        found = _call_operator(codec, eqn, casts, *operands)
    elif eqn.primitive is primitives.gather_p:
        found = _gather(codec, eqn, casts, *operands)
    else:
        codes, *starts = operands
        found = _read_rows(codec, casts, codes, equations.sliced_rows(eqn, codes.shape[0], *starts))
    return sharding.conform(found, array_type(eqn.outvars[0]))


def _read_rows(codec: Codec, casts: Casts, codes: jax.Array, rows: jax.Array) -> jax.Array:
    return equations.cast(embedding_p(rows, codes, codec, padding_idx=-1, nan_past_end=True), casts)


def _call_operator(codec: Codec, eqn: JaxprEqn, casts: Casts, *operands: jax.Array) -> jax.Array:
    params = {name: x for name, x in eqn.params.items() if name != "call"}

    def call(ids: jax.Array, codes: jax.Array, *rest: PyTree) -> jax.Array:
        if eqn.primitive is embedding_p.primitive:
            return equations.cast(embedding_p(ids, codes, codec, **params), casts)
        offsets, weights, _ = rest
        if not casts:
            return embedding_bag_p(ids, codes, offsets, weights, codec, **params)
        # A cast must come before the pooling.
        own = equations.cast_own_rows(ids, codes, casts, params["padding_idx"], codec)
        return embedding_bag_p(*own, offsets, weights, None, **params | {"padding_idx": -1})

    return equations.for_each_example(eqn, call, *operands)


def _gather(
    codec: Codec, eqn: JaxprEqn, casts: Casts, codes: jax.Array, indices: jax.Array
) -> jax.Array:
    height, fills = codes.shape[0], eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    rows = equations.gathered_rows(eqn, height, indices, clip=not fills)
    found = _read_rows(codec, casts, codes, rows)
    if fills and equations.has_own_fill(eqn):
        found = masked(rows < height, found, eqn.params["fill_value"])
    # The gather may keep or drop any axis of length one, and put the axes of a row anywhere.
    row_axes, shape = eqn.params["dimension_numbers"].offset_dims, array_type(eqn.outvars[0]).shape
    found = found.reshape((*rows.shape, *(shape[axis] for axis in row_axes)))
    return jnp.moveaxis(found, tuple(range(rows.ndim, found.ndim)), row_axes)
