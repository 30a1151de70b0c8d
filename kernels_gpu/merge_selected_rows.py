"""Summing the values of duplicate rows."""

import jax
import jax.numpy as jnp

from jaxops._base.summation import Summation
from jaxops.kernels_gpu import run_sums
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import count_refusal

DTYPES = FLOATS | {"int32"}


def refusal(values: jax.Array, summation: Summation, *, slots: int) -> str | None:
    if values.dtype.name not in FLOATS:
        return "the kernel does not sum integers"
    return count_refusal(summation.run.size)


def merge_selected_rows(
    values: jax.Array, summation: Summation, *, slots: int, route: Route
) -> jax.Array:
    runs = run_sums.prepare(values, summation, route)
    count, width = summation.run.size, runs.values.shape[1]
    tiling = run_sums.tile_positions(count, width)

    def kernel(program: Program, inputs: tuple[run_sums.Runs[Ref], Ref], out: Ref) -> None:
        runs, distinct = inputs
        own = tiling.row_numbers(program.number)
        columns = tiling.column_numbers(program.number)
        started = run_sums.run_starts(program, runs, tiling)
        total = run_sums.sum_runs(program, runs, tiling, started)
        program.store(out, (started, columns), total, (started < slots) & (columns < width))
        is_empty = (own >= program.load(distinct, (jnp.int32(0),), True)) & (own < slots)
        program.store(out, (own, columns), 0, is_empty & (columns < width))

    distinct = jnp.where(summation.run < count, summation.run + 1, 0).max(keepdims=True)
    (merged,) = launch(
        "merge_selected_rows",
        kernel,
        tiling.programs,
        (runs, distinct),
        [jax.ShapeDtypeStruct((slots, width), values.dtype)],
        route=route,
        warps=run_sums.WARPS,
    )
    return merged.reshape(slots, *values.shape[1:])
