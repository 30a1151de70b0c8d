"""The equations that read whole rows of a table, and the gradient of each as rows and values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _compat, _mapped, _sharding
from jaxops.lowering import pairs
from jaxops.lowering.embedding import gradient_rows
from jaxops.lowering.numerics import saturate
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p, sparse_gradient

Slots = tuple[jax.Array, jax.Array]


class Lookup(NamedTuple):
    """How one equation reads a table.

    Attributes:
        position: Which operand is the table.
        gradient: ``(eqn, cotangent, *operands)`` to rows of any shape, and a value for each.
            A row that gets no gradient is the height, with any value.
        copies: Whether the result is a copy of the rows, so that a cast may follow the lookup
            instead of preceding it.
        incidental: Whether this is slicing, which ordinary parameters undergo too. It does not
            make a leaf a table, but neither does it make a table dense.
    """

    position: int
    gradient: Callable[..., Slots]
    copies: bool = True
    incidental: bool = False


def recognise(eqn: Any, batch: int = 0) -> Lookup | None:
    """The lookup that ``eqn`` is, if it is one, ignoring ``batch`` leading axes of the table."""
    name, params = eqn.primitive.name, eqn.params
    if eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        if any(level[1] for level in params["call"].levels):
            return None
        if eqn.primitive is embedding_p.primitive:
            return Lookup(1, _embedding)
        return Lookup(1, _embedding_bag, copies=False)
    if name not in ("gather", "dynamic_slice", "slice") or not eqn.invars[0].aval.shape:
        return None
    height, *row = eqn.invars[0].aval.shape[batch:]
    if name == "gather":
        numbers = params["dimension_numbers"]
        whole_rows = params["slice_sizes"] == (1, *row) and 0 in numbers.start_index_map
        return Lookup(0, _gather) if whole_rows and not numbers.operand_batching_dims else None
    count, *found = eqn.outvars[0].aval.shape
    if found != row:
        return None
    if name == "dynamic_slice":
        return Lookup(0, _dynamic_slice, incidental=count != 1)
    return Lookup(0, _slice, incidental=True) if count != height else None


def read(eqn: Any, operands: list[Any]) -> jax.Array:
    """The result of a lookup. Where `embedding` is faster than JAX's gather, it takes over."""
    if eqn.primitive.name == "gather" and _is_better_as_embedding(eqn):
        table, indices = operands
        is_filled = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        rows = _gathered_rows(eqn, table.shape[0], indices, clip=not is_filled)
        found = embedding_p(rows, table, None, padding_idx=-1, nan_past_end=True)
        return found.reshape(eqn.outvars[0].aval.shape)
    return _compat.rebind(eqn, operands)[0]


def _is_better_as_embedding(eqn: Any) -> bool:
    table, indices = (x.aval for x in eqn.invars)
    fill, windows = eqn.params["fill_value"], eqn.params["dimension_numbers"].offset_dims
    return (
        pairs.pay(math.prod(indices.shape[:-1]), table.shape[1:])
        and all(x.sharding.mesh.empty for x in (table, indices))
        and windows[:1] == (indices.ndim - 1,)
        and (fill is None or math.isnan(abs(fill)))
    )


def _embedding(eqn: Any, ct: jax.Array, ids: jax.Array, table: Any) -> Slots:
    return gradient_rows(ids, table.shape[0], eqn.params["padding_idx"]), ct


def _embedding_bag(eqn: Any, ct: jax.Array, *operands: Any) -> Slots:
    params = dict(eqn.params)
    call = params.pop("call")

    def gradient(ct: jax.Array, *operands: Any) -> Slots:
        return sparse_gradient(ct, *call.operands.unflatten(operands), **params)

    return _mapped.vmapped(gradient, tuple((True, *level) for level in call.levels))(ct, *operands)


def _gathered_rows(eqn: Any, height: int, indices: jax.Array, *, clip: bool) -> jax.Array:
    """The row of each slice. Without ``clip``, the height for one out of range on any axis."""
    indices = saturate(_sharding.unsplit(indices, indices.ndim))
    axes = eqn.params["dimension_numbers"].start_index_map
    starts = {axis: indices[..., i] for i, axis in enumerate(axes)}
    rows = starts.pop(0)
    if clip:
        return jnp.clip(rows, 0, height - 1)
    live = (rows >= 0) & (rows < height)
    for start in starts.values():
        live &= start == 0
    return jnp.where(live, rows, height)


def _gather(eqn: Any, ct: jax.Array, table: Any, indices: jax.Array) -> Slots:
    # The transpose is a scatter, which drops what is out of range unless it is told to clip.
    clip = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    rows = _gathered_rows(eqn, table.shape[0], indices, clip=clip)
    numbers = eqn.params["dimension_numbers"]
    batch = [axis for axis in range(ct.ndim) if axis not in numbers.offset_dims]
    value = _sharding.unsplit(ct.transpose(*batch, *numbers.offset_dims), rows.ndim)
    return rows, value.reshape(rows.shape + table.shape[1:])


def _dynamic_slice(eqn: Any, ct: jax.Array, table: Any, start: jax.Array, *_: Any) -> Slots:
    count = ct.shape[0]
    first = jnp.clip(saturate(jnp.asarray(start)), 0, table.shape[0] - count)
    return first + lax.iota(jnp.int32, count), ct


def _slice(eqn: Any, ct: jax.Array, table: Any) -> Slots:
    step = (eqn.params["strides"] or (1,))[0]
    return eqn.params["start_indices"][0] + step * lax.iota(jnp.int32, ct.shape[0]), ct


def flatten(rows: jax.Array, value: jax.Array) -> Slots:
    """Rows of any shape and their values, as one list of slots."""
    if rows.ndim == 1:
        return rows, value
    count = math.prod(rows.shape)
    value = _sharding.unsplit(value, rows.ndim).reshape(count, *value.shape[rows.ndim :])
    return _sharding.unsplit(rows, rows.ndim).reshape(count), value
