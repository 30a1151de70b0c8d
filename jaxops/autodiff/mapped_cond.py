"""Seeing through what ``vmap`` makes of a ``cond`` whose predicate differs between examples.

JAX broadcasts the table to every example, selects between it and its ``stop_gradient`` by the
predicate, and looks rows up in the batched result. Here that is read as a lookup in the one table,
with a gate that says which examples have a gradient.
"""

import dataclasses
from typing import Any

from jax import lax

from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p


def repeats_table(eqn: Any, batch: int) -> bool:
    """Whether a broadcast only adds or stretches the axes before a table's own."""
    own = eqn.invars[0].aval.shape[batch:]
    shape, axes = eqn.params["shape"], tuple(eqn.params["broadcast_dimensions"])
    first = len(shape) - len(own)
    return tuple(shape[first:]) == own and axes[batch:] == tuple(range(first, len(shape)))


def selects_examples(eqn: Any, jaxpr: Any, batch: int) -> bool:
    """Whether the predicate of a ``select_n`` is the same over the whole of each table."""
    source = next((e for e in jaxpr.eqns if any(x is eqn.invars[0] for x in e.outvars)), None)
    if source is None or source.primitive.name != "broadcast_in_dim":
        return False
    return batch > 0 and all(axis < batch for axis in source.params["broadcast_dimensions"])


def on_one_table(eqn: Any, batch: int) -> tuple[Any, tuple[int, ...]] | None:
    """A lookup in a table with batch axes as one in the table itself, if it can be.

    The second result says which axes of the looked-up rows the batch axes are.
    """
    leading = tuple(range(batch))
    if eqn.primitive in (embedding_p.primitive, embedding_bag_p.primitive):
        call = eqn.params["call"]
        outer, inner = call.levels[:batch], call.levels[batch:]
        if len(outer) != batch or not all(level[0] and level[1] for level in outer):
            return None
        levels = (*((True, False, *level[2:]) for level in outer), *inner)
        return eqn.replace(
            params=eqn.params | {"call": dataclasses.replace(call, levels=levels)}
        ), leading
    if eqn.primitive.name != "gather":
        return None
    numbers = eqn.params["dimension_numbers"]
    axes = tuple(numbers.start_indices_batching_dims)
    if tuple(numbers.operand_batching_dims) != leading or list(axes) != sorted(axes):
        return None
    plain = lax.GatherDimensionNumbers(
        numbers.offset_dims,
        tuple(axis - batch for axis in numbers.collapsed_slice_dims),
        tuple(axis - batch for axis in numbers.start_index_map),
    )
    changes = dict(dimension_numbers=plain, slice_sizes=eqn.params["slice_sizes"][batch:])
    hints = dict(unique_indices=False, indices_are_sorted=False)
    return eqn.replace(params=eqn.params | changes | hints), axes
