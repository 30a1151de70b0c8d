"""Sorting rows, and numbering the runs of equal ones."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.rows import is_live, scatter_set
from jaxops._base.target import Target
from jaxops.lowering import small_tables
from jaxops.lowering.sorting import sort


def find_runs(
    rows: jax.Array, *, height: int, slots: int, target: Target
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The merged rows, then the ``order`` and ``run`` of a `Summation`."""
    count = rows.shape[0]
    if count == 0:
        return rows, rows, rows
    rows = jnp.where(is_live(rows, height), target.on_every_device(rows), height)
    unsorted = rows
    rows, order = sort(rows, height, target)
    previous = lax.pad(rows, jnp.int32(-1), [(1, -1, 0)])
    starts = (rows != previous).astype(jnp.int32)
    run = jnp.where(rows < height, lax.cumsum(starts) - 1, count).astype(jnp.int32)
    if small_tables.is_small(height, count, target):
        return small_tables.distinct_rows(unsorted, height, slots), order, run
    return scatter_set(jnp.full_like(rows, height, shape=(slots,)), run, rows), order, run
