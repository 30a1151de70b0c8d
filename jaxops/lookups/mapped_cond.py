"""Seeing through what ``vmap`` makes of a ``cond`` whose predicate differs between examples.

JAX broadcasts the table to every example, selects between it and its ``stop_gradient`` by the
predicate, and looks rows up in the batched result. Here that is read as a lookup in the one table,
with a gate that says which examples have a gradient. ``batch_rank`` is the number of axes that the
table has been broadcast to so far.
"""

import dataclasses

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxops._jax import primitives
from jaxops._jax.jaxprs import array_type
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p


def repeats_table(eqn: JaxprEqn, batch_rank: int) -> bool:
    """Whether a broadcast only adds or stretches the axes before a table's own."""
    own = array_type(eqn.invars[0]).shape[batch_rank:]
    shape = eqn.params["shape"]
    axes = tuple(eqn.params["broadcast_dimensions"])
    first = len(shape) - len(own)
    return tuple(shape[first:]) == own and axes[batch_rank:] == tuple(range(first, len(shape)))


def selects_examples(eqn: JaxprEqn, jaxpr: Jaxpr, batch_rank: int) -> bool:
    """Whether the predicate of a ``select_n`` is the same over the whole of each table."""
    source = next((e for e in jaxpr.eqns if any(x is eqn.invars[0] for x in e.outvars)), None)
    if source is None or source.primitive is not primitives.broadcast_in_dim_p:
        return False
    return batch_rank > 0 and all(
        axis < batch_rank for axis in source.params["broadcast_dimensions"]
    )


def on_one_table(eqn: JaxprEqn, batch_rank: int) -> tuple[JaxprEqn, tuple[int, ...]] | None:
    """A lookup in a table with batch axes as one in the table itself, if it can be.

    The second result says which axes of the looked-up rows the batch axes are.
    """
    leading = tuple(range(batch_rank))
    if eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        call = eqn.params["call"]
        outer, inner = call.levels[:batch_rank], call.levels[batch_rank:]
        if len(outer) != batch_rank or not all(level[0] and level[1] for level in outer):
            return None
        levels = (*((True, False, *level[2:]) for level in outer), *inner)
        call = dataclasses.replace(call, levels=levels)
        return eqn.replace(params=eqn.params | {"call": call}), leading
    if eqn.primitive is not primitives.gather_p:
        return None
    numbers = eqn.params["dimension_numbers"]
    axes = tuple(numbers.start_indices_batching_dims)
    if tuple(numbers.operand_batching_dims) != leading or list(axes) != sorted(axes):
        return None
    plain = lax.GatherDimensionNumbers(
        numbers.offset_dims,
        tuple(axis - batch_rank for axis in numbers.collapsed_slice_dims),
        tuple(axis - batch_rank for axis in numbers.start_index_map),
    )
    changes = dict(dimension_numbers=plain, slice_sizes=eqn.params["slice_sizes"][batch_rank:])
    hints = dict(unique_indices=False, indices_are_sorted=False)
    return eqn.replace(params=eqn.params | changes | hints), axes
