"""Summing duplicates with no sort, for a table that is much smaller than its batch.

On a CPU a scatter-add has a fixed order, so the slots can be added to a buffer of the table's
height. Nothing then uses the sort, and XLA drops it.
"""

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import is_live, masked, scatter_add, scatter_set, take
from jaxops._base.summation import Summation
from jaxops._base.target import Target

_LEAST_SLOTS_FOR_A_ROW = 8
# The native kernels sort fewer slots in microseconds, and are shared, where this compiles for each
# table.
LEAST_SLOTS_TO_BEAT_KERNELS = 4096


def is_small(height: int, slots: int, target: Target) -> bool:
    return target.cpu and not target.symbolic and 0 < _LEAST_SLOTS_FOR_A_ROW * height <= slots


def sums_without_sorting(summation: Summation | None, height: int, target: Target) -> bool:
    """A bag's terms are left to the sort, since a scatter would need a row for each id."""
    if summation is None or summation.rows is None or summation.picks is not None:
        return False
    return is_small(height, summation.rows.size, target)


def beats_kernels(summation: Summation, height: int, target: Target) -> bool:
    has_many = summation.run.size >= LEAST_SLOTS_TO_BEAT_KERNELS
    return has_many and sums_without_sorting(summation, height, target)


def distinct_rows(rows: jax.Array, height: int, slots: int) -> jax.Array:
    """The rows that are in range, ascending and padded with ``height``."""
    touched = scatter_set(jnp.full(height, height, jnp.int32), rows, rows)
    return jnp.pad(jnp.sort(touched), (0, slots - height), constant_values=height)


def sums(rows: jax.Array, values: jax.Array, summation: Summation, height: int) -> jax.Array:
    """The sum for each of the distinct ``rows``."""
    assert summation.rows is not None
    terms = summation.terms(values).expand().astype(accumulator_dtype(values.dtype))
    zeros = jnp.zeros_like(terms, shape=(height, *values.shape[1:]))
    found = take(scatter_add(zeros, summation.rows, terms), rows)
    return masked(is_live(rows, height), found).astype(values.dtype)
