"""`Sums`, the form of a gradient that costs nothing to make, and the leaves that it stands for."""

import jax
import jax.numpy as jnp

from jaxops._base.rows import is_live, masked
from jaxops._base.summation import Sums, Terms, most_distinct_rows
from jaxops.primitives.embedding import read_rows
from jaxops.primitives.find_runs import plan_sums
from jaxops.primitives.merge_selected_rows import merge_selected_rows_p


def planned(rows: jax.Array, terms: Terms, height: int) -> Sums:
    """Sort the slots, but do not sum them yet."""
    distinct, summation = plan_sums(rows, terms, height, most_distinct_rows(rows.size, height))
    return Sums(distinct, terms.values, summation)


def merged_leaves(sums: Sums, height: int, slots: int) -> tuple[jax.Array, jax.Array]:
    """The distinct rows and their values, padded to so many slots."""
    rows, value, summation = sums
    if summation is not None:
        value = merge_selected_rows_p(value, summation, slots=rows.size)
    if slots == rows.size:
        return rows, value
    spare = [(0, slots - rows.size)]
    value = jnp.pad(value, spare + [(0, 0)] * (value.ndim - 1))
    return jnp.pad(rows, spare, constant_values=height), value


def unmerged_leaves(sums: Sums, height: int) -> tuple[jax.Array, jax.Array] | None:
    """A row and a value for each term, with no sort. None if the terms are already summed."""
    _, values, summation = sums
    if summation is None or summation.rows is None:
        return None
    live = is_live(summation.rows, height)
    value = summation.terms(values).expand(read_rows).astype(values.dtype)
    return jnp.where(live, summation.rows, height), masked(live, value)
