"""Adding row-sparse values to a table in place."""

import jax

from jaxops._base.dtypes import accumulator_dtype, saturate_to_int32
from jaxops._base.rows import is_live
from jaxops._base.summation import Summation
from jaxops.kernels_gpu import run_sums
from jaxops.kernels_gpu.find_runs import find_runs
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix, count_refusal

DTYPES = FLOATS | INTEGERS


def refusal(table: jax.Array, rows: jax.Array, value: jax.Array, **promises: bool) -> str | None:
    if table.dtype.name not in FLOATS:
        return "the kernel does not sum integers"
    return count_refusal(rows.size)


def add_rows(
    table: jax.Array,
    rows: jax.Array,
    value: jax.Array,
    *,
    merged: bool,
    onto_zeros: bool,
    levels: int | None = None,
    route: Route,
) -> jax.Array:
    add = _add_distinct_rows if merged else _sum_and_add_rows
    return add(as_matrix(table), saturate_to_int32(rows), as_matrix(value), route).reshape(
        table.shape
    )


def _add_distinct_rows(
    table: jax.Array, rows: jax.Array, value: jax.Array, route: Route
) -> jax.Array:
    height, width = table.shape
    wide = accumulator_dtype(table.dtype)
    tiling = Tiling.of(rows.size, width)

    def kernel(program: Program, inputs: tuple[Ref, Ref], table: Ref) -> None:
        slots = tiling.row_numbers(program.number)
        columns = tiling.column_numbers(program.number)
        rows = program.load(inputs[0], (slots,), slots < tiling.height, height)
        live = is_live(rows, height) & (columns < width)
        old = program.load(table, (rows, columns), live).astype(wide)
        step = program.load(inputs[1], (slots, columns), live).astype(wide)
        program.store(table, (rows, columns), old + step, live)

    return launch("add_rows", kernel, tiling.programs, (rows, value), [table], route=route)[0]


def _sum_and_add_rows(
    table: jax.Array, rows: jax.Array, value: jax.Array, route: Route
) -> jax.Array:
    height, width = table.shape
    wide = accumulator_dtype(table.dtype)
    count = rows.size
    tiling = run_sums.tile_positions(count, width)

    def kernel(program: Program, inputs: tuple[Ref, run_sums.Runs[Ref]], table: Ref) -> None:
        merged_rows, runs = inputs
        columns = tiling.column_numbers(program.number)
        started = run_sums.run_starts(program, runs, tiling)
        rows = program.load(merged_rows, (started,), started < count)
        live = (started < count) & (columns < width)
        old = program.load(table, (rows, columns), live).astype(wide)
        total = run_sums.sum_runs(program, runs, tiling, started)
        program.store(table, (rows, columns), old + total, live)

    merged_rows, order, run = find_runs(rows, height=height, slots=count, route=route)
    value = value if accumulator_dtype(value.dtype) == wide else value.astype(wide)
    inputs = merged_rows, run_sums.prepare(value, Summation(order, run), route)
    return launch(
        "add_rows", kernel, tiling.programs, inputs, [table], route=route, warps=run_sums.WARPS
    )[0]
