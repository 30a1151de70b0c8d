"""Numbering the runs of equal rows in one launch, after XLA has sorted them."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.rows import is_live
from jaxops._base.target import Target
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import power_of_two
from jaxops.lowering import find_runs as lowering
from jaxops.lowering.sorting import sort

DTYPES = frozenset({"int32"})

# How many positions a program numbers, and how many it reads at once to count the earlier runs.
BLOCK, _STRIDE = 1024, 8192
# Each program counts the earlier runs itself, which is quadratic. Beyond this, XLA's scan wins.
_MOST_SLOTS = 2**18


def find_runs(
    rows: jax.Array, *, height: int, slots: int, route: Route
) -> tuple[jax.Array, jax.Array, jax.Array]:
    count, target = rows.size, Target("cuda")
    if count > _MOST_SLOTS:
        return lowering.find_runs(rows, height=height, slots=slots, target=target)
    block, stride = (min(size, power_of_two(count)) for size in (BLOCK, _STRIDE))

    def kernel(program: Program, sorted_rows: Ref, merged: Ref, run: Ref) -> None:
        def read(positions: jax.Array, end: jax.Array | int) -> tuple[jax.Array, jax.Array]:
            """The rows at the positions before ``end``, and 1 where one starts a run."""
            inside = positions < end
            row = program.load(sorted_rows, (positions,), inside, height)
            previous = program.load(sorted_rows, (positions - 1,), inside & (positions > 0), -1)
            return row, ((row != previous) & (row < height)).astype(jnp.int32)

        def count_starts(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            done, total = state
            _, starts = read(done + lax.iota(jnp.int32, stride), first)
            return done + stride, total + starts.sum(dtype=jnp.int32)

        first, zero = program.number * block, jnp.zeros((), jnp.int32)
        _, earlier = lax.while_loop(lambda state: state[0] < first, count_starts, (zero, zero))
        positions = first + lax.iota(jnp.int32, block)
        row, starts = read(positions, count)
        begun = earlier + lax.cumsum(starts)
        inside = positions < count
        program.store(run, (positions,), jnp.where(row < height, begun - 1, count), inside)
        # The positions that start no run are as many as the empty slots, and fill those backward.
        slot = jnp.where(starts > 0, begun - 1, count - 1 - (positions - begun))
        program.store(merged, (slot,), jnp.where(starts > 0, row, height), inside & (slot < slots))

    sorted_rows, order = sort(jnp.where(is_live(rows, height), rows, height), height, target)
    outputs = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in (slots, count)]
    programs = -(-count // block)
    merged, run = launch("find_runs", kernel, programs, sorted_rows, outputs, route=route, warps=16)
    return merged, order, run
