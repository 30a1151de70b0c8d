"""One kernel that sums duplicate rows, runs an optimizer's row program, and stores the state."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxops._base.rounding import Places
from jaxops._base.row_program import Arrays, RowOperands, RowProgram
from jaxops._base.rows import is_live
from jaxops.kernels_gpu import row_steps, run_sums
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix, count_refusal

DTYPES = row_steps.DTYPES

# A program that is not elementwise holds whole rows, and in one warp: a second warp might read a
# row's count after the first had advanced it. A longer row would not fit in the registers.
_LONGEST_WHOLE_ROW = 1024


class _Inputs(NamedTuple):
    rows: Ref
    grad: Ref | run_sums.Runs[Ref]
    read: list[Ref]
    shared: list[Ref]


def refusal(operands: RowOperands, *, height: int, program: RowProgram) -> str | None:
    (rows, grad, summation), state, read, shared = operands
    row = grad.shape[1:]
    if grad.dtype.name not in FLOATS:
        return "the kernel does not sum integers"
    if any(x.ndim for x in shared):
        return "the update uses an array that is neither a scalar nor part of a table"
    if not program.elementwise and math.prod(row) > _LONGEST_WHOLE_ROW:
        return f"the update works on whole rows of more than {_LONGEST_WHOLE_ROW} elements"
    reasons = [count_refusal(rows.size if summation is None else summation.run.size)]
    reasons += [row_steps.shape_refusal(x, row) for x in (*state, *read)]

    def check(primitive: Primitive, *operands: jax.Array, **params: object) -> jax.Array:
        result = primitive.bind(*operands, **params)
        if params.get("accuracy") is not None or params.get("out_dtype") is not None:
            reasons.append(f"the kernel does not take the options of {primitive}")
        reasons.append(row_steps.step_refusal(primitive, operands, result, row))
        return result

    def two_rows(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype)

    tables = jax.tree.map(two_rows, (grad, state, read))
    places = jax.eval_shape(lambda: Places.of(jnp.zeros(2, jnp.int32), row))
    jax.eval_shape(functools.partial(program, apply=check), *tables, shared, places)
    return next(filter(None, reasons), None)


def update_rows(operands: RowOperands, *, height: int, program: RowProgram, route: Route) -> Arrays:
    (rows, grad, summation), state, read, shared = operands
    width = as_matrix(grad).shape[1]
    count = rows.size if summation is None else summation.run.size
    tiling = run_sums.tile_positions(count, width, whole_rows=not program.elementwise)
    gradient = as_matrix(grad) if summation is None else run_sums.prepare(grad, summation, route)
    update_type = jax.ShapeDtypeStruct((rows.size, width), program.update_dtype)
    updates = [] if program.update is None else [update_type]
    results = launch(
        "update_rows",
        functools.partial(_kernel, program, tiling, height, width),
        tiling.programs,
        _Inputs(rows, gradient, [as_matrix(x) for x in read], [x.reshape(1) for x in shared]),  # type: ignore[arg-type]
        [*updates, *map(as_matrix, state)],
        route=route,
        warps=run_sums.WARPS,
    )
    shapes = [(rows.size, *grad.shape[1:]) for _ in updates] + [x.shape for x in state]
    return tuple(x.reshape(shape) for x, shape in zip(results, shapes))


def _kernel(
    row_program: RowProgram,
    tiling: Tiling,
    height: int,
    width: int,
    program: Program,
    inputs: _Inputs,
    *results: Ref,
) -> None:
    """``results`` are the update, if ``row_program`` has one, and then the state."""
    state = results if row_program.update is None else results[1:]
    slots = inputs.rows.shape[0]
    own = tiling.row_numbers(program.number)
    columns = tiling.column_numbers(program.number)
    in_row = columns < width

    def row_of(slot: jax.Array) -> jax.Array:
        return program.load(inputs.rows, (slot,), slot < slots, height)

    runs = inputs.grad if isinstance(inputs.grad, run_sums.Runs) else None
    slot = own if runs is None else run_sums.run_starts(program, runs, tiling)
    row = row_of(slot)
    live = is_live(row, height)

    def place(table: Ref) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        """The index and mask of this tile's part of a table, which may be a single column."""
        if table.shape[1] == width:
            return (row, columns), live & in_row
        return (row, jnp.zeros((1, 1), jnp.int32)), live

    old = [program.load(x, *place(x), 1) for x in state]
    read = [program.load(x, *place(x), 1) for x in inputs.read]
    shared = [program.load(x, (jnp.int32(0),), True) for x in inputs.shared]
    if isinstance(inputs.grad, run_sums.Runs):
        total = run_sums.sum_runs(program, inputs.grad, tiling, slot)
    else:
        total = program.load(inputs.grad, (slot, columns), live & in_row)
    apply = functools.partial(row_steps.apply, in_row, tiling.rows)
    update, fresh = row_program(total, old, read, shared, Places(row, columns), apply)
    for table, new in zip(state, fresh):
        index, mask = place(table)
        program.store(table, index, new, mask)
    if update is not None:
        program.store(results[0], (slot, columns), update, live & in_row)
        is_empty = (own < slots) & ~is_live(row_of(own), height)
        program.store(results[0], (own, columns), 0, is_empty & in_row)
