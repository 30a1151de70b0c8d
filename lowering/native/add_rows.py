"""Adding row-sparse values to a table in place. Each row is summed first, and rounded once."""

import jax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.row_program import Arrays
from jaxops._base.summation import Summation, most_distinct_rows
from jaxops._base.target import Target
from jaxops.lowering.native.find_runs import find_runs
from jaxops.lowering.native.runs import apply_to_runs
from jaxops.lowering.native.runtime import row_code
from jaxops.lowering.native.runtime.processor import float_refusal


def refusal(table: jax.Array, rows: jax.Array, value: jax.Array, **_: object) -> str | None:
    return float_refusal(table.dtype)


def _add(total: jax.Array, state: Arrays, *_: object) -> jax.Array:
    wide = accumulator_dtype(state[0].dtype)
    return state[0].astype(wide) + total.astype(wide)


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
    height, summation = table.shape[0], None
    if value.dtype != table.dtype:
        value = value.astype(accumulator_dtype(table.dtype))
    if not merged:
        slots = most_distinct_rows(rows.size, height)
        rows, order, run = find_runs(rows, height=height, slots=slots, target=target)
        summation = Summation(order, run)
    code = row_code.code_of(_add, value, (table,))
    _, (table,) = apply_to_runs(
        code,
        rows,
        value,
        summation,
        height=height,
        slots=rows.size,
        levels=levels,
        target=target,
        state=(table,),
    )
    return table
