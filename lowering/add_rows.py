"""Adding row-sparse values to a table."""

import jax

from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._base.rows import scatter_add, take
from jaxops._base.summation import Summation, most_distinct_rows
from jaxops._base.target import Target
from jaxops.lowering.fence import fence
from jaxops.lowering.find_runs import find_runs
from jaxops.lowering.merge_selected_rows import merge_selected_rows
from jaxops.lowering.narrow_floats import put


def add_rows(
    table: jax.Array,
    rows: jax.Array,
    value: jax.Array,
    *,
    merged: bool,
    onto_zeros: bool,
    levels: int | None = None,
    target: Target,
) -> jax.Array:
    height, narrow = table.shape[0], is_narrow_float(table.dtype)
    rows = target.on_every_device(rows)
    value = target.on_every_device(value).astype(accumulator_dtype(table.dtype))
    scatter_sums_well = onto_zeros and target.cpu and not narrow
    if not merged and not scatter_sums_well:
        slots = most_distinct_rows(rows.size, height)
        rows, order, run = find_runs(rows, height=height, slots=slots, target=target)
        value = merge_selected_rows(value, Summation(order, run), slots=slots, target=target)
    if not narrow:
        return scatter_add(table, rows, value)
    # Round once, after the sum.
    total = (take(table, rows).astype(value.dtype) + value).astype(table.dtype)
    return put(table, rows, fence([total], target)[0], target)
