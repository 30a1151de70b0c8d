"""Converting between slots and `Summands`, a gradient whose duplicate rows are not yet summed.

An optimizer's kernel sums `Summands` while it updates the rows, so the merged gradient need never
be stored.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxops._base.row_program import RowOperands, RowProgram
from jaxops._base.rows import is_live, masked
from jaxops._base.summation import Scattered, Summands, Sums, Terms, most_distinct_rows
from jaxops._jax import sharding
from jaxops.primitives.embedding import read_rows
from jaxops.primitives.find_runs import plan_sums
from jaxops.primitives.merge_selected_rows import merge_selected_rows_p
from jaxops.primitives.update_owners import run_program


def is_scattered(rows: jax.Array, height: int) -> bool:
    """Whether the slots are sharded over a mesh axis whose size divides ``height``.

    Each device can then own an equal share of the table's rows, and be sent the slots of those
    rows.
    """
    return (
        rows.ndim == 1 and rows.size != 0 and sharding.divides(rows, sharding.spec(rows)[0], height)
    )


def planned(rows: jax.Array, terms: Terms, height: int) -> Summands:
    """Sort the slots by row, but do not sum them yet. Scattered slots are not even sorted."""
    if is_scattered(rows, height) and terms.picks is None and terms.weights is None:
        (axis,) = sharding.spec(rows)
        columns = sharding.without(sharding.spec(terms.values)[1:], (axis,))
        return Scattered(rows, sharding.split_like(terms.values, rows, (axis, *columns)))
    distinct, summation = plan_sums(rows, terms, height, most_distinct_rows(rows.size, height))
    return Sums(distinct, terms.values, summation)


def merged_leaves(sums: Summands, height: int, slots: int) -> tuple[jax.Array, jax.Array]:
    """The distinct rows and their summed values, padded with empty slots to length ``slots``."""
    if isinstance(sums, Scattered):
        counts = _summed_by_owners(sums.with_values(jnp.ones_like(sums.rows)), height)
        return jnp.where(counts > 0, sums.rows, height), _summed_by_owners(sums, height)
    rows, value, summation = sums
    if summation is not None:
        value = merge_selected_rows_p(value, summation, slots=rows.size)
    if slots == rows.size:
        return rows, value
    spare = [(0, slots - rows.size)]
    value = jnp.pad(value, spare + [(0, 0)] * (value.ndim - 1))
    return jnp.pad(rows, spare, constant_values=height), value


def _summed_by_owners(slots: Scattered, height: int) -> jax.Array:
    """Sum each row on the device that owns it, and put the sum in the row's first slot."""
    program = replace(RowProgram.passing_on(slots.values.dtype), rounds=False)
    return run_program(program, RowOperands(slots), height)[0]


def unmerged_leaves(sums: Summands, height: int) -> tuple[jax.Array, jax.Array] | None:
    """A row and a value for each term, with no sort. None if the terms are already summed."""
    if isinstance(sums, Scattered):
        rows, value = sums
    elif sums.summation is None or sums.summation.rows is None:
        return None
    else:
        rows, terms = sums.summation.rows, sums.summation.terms(sums.values)
        value = terms.expand(read_rows).astype(sums.values.dtype)
    live = is_live(rows, height)
    return jnp.where(live, rows, height), masked(live, value)
