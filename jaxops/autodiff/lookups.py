"""The equations that read whole rows of a table, and the gradient of each as rows and values."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import compat, sharding
from jaxops._base.dtypes import accumulator, saturate
from jaxops._base.rows import gradient_rows
from jaxops._base.summation import Terms
from jaxops.primitives.core import batching
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p, sparse_gradient

Slots = tuple[jax.Array, Terms]


class Lookup(NamedTuple):
    """How one equation reads a table.

    Attributes:
        position: Which operand is the table.
        gradient: ``(eqn, cotangent, *operands)`` to rows of any shape, and their `Terms`.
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
    """The result of a lookup. A gather that equals `embedding` becomes one, to get its kernels."""
    if eqn.primitive.name == "gather" and _equals_embedding(eqn):
        table, indices = operands
        is_filled = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        rows = _gathered_rows(eqn, table.shape[0], indices, clip=not is_filled)
        found = embedding_p(rows, table, None, padding_idx=-1, nan_past_end=True)
        return found.reshape(eqn.outvars[0].aval.shape)
    return compat.rebind(eqn, operands)[0]


def _equals_embedding(eqn: Any) -> bool:
    table, indices = (x.aval for x in eqn.invars)
    fill, windows = eqn.params["fill_value"], eqn.params["dimension_numbers"].offset_dims
    return (
        all(x.sharding.mesh.empty for x in (table, indices))
        and windows[:1] in ((), (indices.ndim - 1,))
        and (fill is None or math.isnan(abs(fill)))
    )


def _embedding(eqn: Any, ct: jax.Array, ids: jax.Array, table: Any) -> Slots:
    return gradient_rows(ids, table.shape[0], eqn.params["padding_idx"]), Terms(ct)


def _embedding_bag(eqn: Any, ct: jax.Array, *operands: Any) -> Slots:
    params = dict(eqn.params)
    call = params.pop("call")

    def gradient(ct: jax.Array, *operands: Any) -> Slots:
        return sparse_gradient(ct, *call.operands.unflatten(operands), **params)

    return batching.vmapped(gradient, tuple((True, *level) for level in call.levels))(ct, *operands)


def _gathered_rows(eqn: Any, height: int, indices: jax.Array, *, clip: bool) -> jax.Array:
    """The row of each slice. Without ``clip``, the height for one out of range on any axis."""
    indices = saturate(sharding.unsplit(indices, indices.ndim))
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
    value = sharding.unsplit(ct.transpose(*batch, *numbers.offset_dims), rows.ndim)
    return rows, Terms(value.reshape(rows.shape + table.shape[1:]))


def _dynamic_slice(eqn: Any, ct: jax.Array, table: Any, start: jax.Array, *_: Any) -> Slots:
    count = ct.shape[0]
    first = jnp.clip(saturate(jnp.asarray(start)), 0, table.shape[0] - count)
    return first + lax.iota(jnp.int32, count), Terms(ct)


def _slice(eqn: Any, ct: jax.Array, table: Any) -> Slots:
    step = (eqn.params["strides"] or (1,))[0]
    return eqn.params["start_indices"][0] + step * lax.iota(jnp.int32, ct.shape[0]), Terms(ct)


def flatten(rows: jax.Array, terms: Terms) -> Slots:
    """Rows of any shape and their terms, as one list of slots."""
    rank = rows.ndim
    if rank == 1:
        return rows, terms

    def flat(x: jax.Array) -> jax.Array:
        return sharding.unsplit(x, rank).reshape(math.prod(x.shape[:rank]), *x.shape[rank:])

    if terms.picks is not None:  # Each example picks from its own stretch of the flat values.
        *batch, stretch = terms.values.shape[:rank]
        example = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1)
        terms = terms._replace(picks=sharding.unsplit(terms.picks, rank) + example * stretch)
    return flat(rows), jax.tree.map(flat, terms)


def join(parts: Sequence[Slots]) -> Slots:
    """The slots of several lookups of one table, as one list."""
    if len(parts) == 1:
        return parts[0]
    all_terms = [terms for _, terms in parts]
    starts = itertools.accumulate((terms.values.shape[0] for terms in all_terms), initial=0)
    picks, weights = [], []
    for (rows, terms), start in zip(parts, starts):
        wide = accumulator(terms.values.dtype)
        picks.append(
            start + (lax.iota(jnp.int32, rows.size) if terms.picks is None else terms.picks)
        )
        weights.append(jnp.ones(rows.size, wide) if terms.weights is None else terms.weights)

    def concatenate(arrays: Sequence[jax.Array]) -> jax.Array:
        axes = (None, *sharding.spec(arrays[0])[1:])
        return jnp.concatenate([sharding.reshard(x, axes) for x in arrays])

    return concatenate([rows for rows, _ in parts]), Terms(
        concatenate([terms.values for terms in all_terms]),
        concatenate(picks) if any(terms.picks is not None for terms in all_terms) else None,
        concatenate(weights) if any(terms.weights is not None for terms in all_terms) else None,
    )
