"""Adding row-sparse values to a table."""

import jax

from jaxops.lowering.merge_rows import find_runs, merge_rows
from jaxops.lowering.numerics import accumulator, is_narrow_float
from jaxops.lowering.rows import fence, put, scatter_add, take
from jaxops.lowering.target import Target


def add_rows(
    table: jax.Array, rows: jax.Array, value: jax.Array, *, merged: bool, target: Target
) -> jax.Array:
    narrow = is_narrow_float(table.dtype)
    rows = target.on_every_device(rows)
    value = target.on_every_device(value).astype(accumulator(table.dtype))
    if not merged and (narrow or not target.cpu):
        rows, order, run = find_runs(rows, height=table.shape[0], target=target)
        value = merge_rows(order, run, value, target=target)
    if not narrow:
        return scatter_add(table, rows, value)
    # Round once, after the sum.
    total = (take(table, rows).astype(value.dtype) + value).astype(table.dtype)
    return put(table, rows, fence([total], target)[0], target)
