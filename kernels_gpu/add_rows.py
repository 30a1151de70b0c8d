"""Adding row-sparse values to a table in place."""

from typing import Any

import jax

from jaxops._base.dtypes import accumulator
from jaxops._base.rows import is_live
from jaxops._base.summation import Summation
from jaxops._base.target import Target
from jaxops.kernels_gpu.merge_selected_rows import merge_selected_rows
from jaxops.kernels_gpu.runtime.pallas import FLOATS, INTEGERS, Program, Ref, launch
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix
from jaxops.lowering.find_runs import find_runs

DTYPES = FLOATS | INTEGERS


def refusal(table: Any, *operands: Any, **params: Any) -> str | None:
    return None if table.dtype.name in FLOATS else "the kernel does not sum integers"


def add_rows(
    table: jax.Array,
    rows: jax.Array,
    value: jax.Array,
    *,
    merged: bool,
    onto_zeros: bool,
    interpret: bool,
) -> jax.Array:
    height, wide = table.shape[0], accumulator(table.dtype)
    if not merged:
        rows, order, run = find_runs(rows, height=height, slots=rows.size, target=Target())
        value = merge_selected_rows(
            value.astype(wide), Summation(order, run), slots=rows.size, interpret=interpret
        )
    tiling = Tiling.of(*as_matrix(value).shape)

    def kernel(program: Program, inputs: tuple[Ref, Ref], table: Ref) -> None:
        slots, columns = tiling.row_numbers(program.number), tiling.column_numbers(program.number)
        rows = program.load(inputs[0], (slots,), slots < tiling.height, height)
        live = is_live(rows, height) & (columns < tiling.width)
        old = program.load(table, (rows, columns), live).astype(wide)
        step = program.load(inputs[1], (slots, columns), live).astype(wide)
        program.store(table, (rows, columns), old + step, live)

    inputs, outputs = (rows, as_matrix(value)), [as_matrix(table)]
    (result,) = launch("add_rows", kernel, tiling.programs, inputs, outputs, interpret=interpret)
    return result.reshape(table.shape)
