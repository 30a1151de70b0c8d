"""Summing the terms of each run of equal rows, inside the kernel that uses the sums.

There are no atomics, so the order of each sum depends on the ids alone. A program has a tile of
consecutive sorted positions, and sums the runs that start there. Only the last of them can go on
past the tile. So that a hot row does not hold one program up, an earlier launch cuts the positions
into segments and sums the *carry* of each: the terms at its start that continue a run. The owner of
a long run reads terms to the end of its own segment, and from there on only carries.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.summation import Summation
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import Program, Ref, Route
from jaxops.kernels_gpu.runtime.tiles import Tiling, as_matrix, power_of_two

WARPS = 1  # A program is one warp, so its sums need no barrier.
_TILE_ELEMENTS = 512  # In its own tile.
_READ_ELEMENTS = 1024  # In each tile in which it reads a long run.
_MOST_ROWS, _MOST_COLUMNS = 16, 128
_CARRY_WARPS, _CARRY_ELEMENTS = 4, 4096

Memory = TypeVar("Memory")


class Runs(NamedTuple, Generic[Memory]):
    """All that a kernel reads to sum runs: arrays outside it, and refs inside.

    ``values`` is a matrix, ``carries`` is None if there is only one segment, and the rest is a
    `Summation`.
    """

    values: Memory
    order: Memory
    run: Memory
    picks: Memory | None
    weights: Memory | None
    carries: Memory | None = None


def tile_positions(count: int, width: int, *, whole_rows: bool = False) -> Tiling:
    """Tiles of ``count`` sorted positions by ``width`` columns."""
    columns = power_of_two(width) if whole_rows else min(power_of_two(width), _MOST_COLUMNS)
    return Tiling(count, width, max(1, min(_TILE_ELEMENTS // columns, _MOST_ROWS)), columns)


def segment_length(count: int) -> int:
    """Near the root of ``count``, so that no run has many more terms than carries to read."""
    return max(_MOST_ROWS, power_of_two(math.isqrt(count)) // 2)


def prepare(values: jax.Array, summation: Summation, route: Route) -> Runs[jax.Array]:
    """Sum the carries."""
    runs = Runs(
        as_matrix(values), summation.order, summation.run, summation.picks, summation.weights
    )
    count, width = summation.run.size, runs.values.shape[1]
    segment = segment_length(count)
    if count <= segment:
        return runs
    # Row i holds the carry of segment i + 1, since the first segment has none.
    tiling = Tiling.of((count - 1) // segment, width, _MOST_COLUMNS, rows=1)
    depth = min(_CARRY_ELEMENTS // tiling.columns, segment)

    def kernel(program: Program, runs: Runs[Ref], carries: Ref) -> None:
        first = (tiling.band(program.number) + 1) * segment
        columns = tiling.column_numbers(program.number)
        continued = program.load(runs.run, (first - 1,), True)
        carry = _sum_terms(program, runs, continued, first, first + segment, depth, columns)
        program.store(
            carries, (tiling.row_numbers(program.number), columns), carry, columns < width
        )

    out = jax.ShapeDtypeStruct((tiling.height, width), accumulator_dtype(values.dtype))
    (carries,) = launch(
        "sum_carries", kernel, tiling.programs, runs, [out], route=route, warps=_CARRY_WARPS
    )
    return runs._replace(carries=carries)


def run_starts(program: Program, runs: Runs[Ref], tiling: Tiling) -> jax.Array:
    """For each position of the tile, the run that starts there, or else the number of positions."""
    positions = tiling.row_numbers(program.number)
    count = tiling.height
    run = _run_at(program, runs, positions)
    previous = program.load(runs.run, (positions - 1,), (positions > 0) & (positions < count), -1)
    return jnp.where(run != previous, run, count)


def sum_runs(program: Program, runs: Runs[Ref], tiling: Tiling, started: jax.Array) -> jax.Array:
    """A tile with the sum of each run of `run_starts` in its row, and zeros in the other rows."""
    positions = tiling.row_numbers(program.number)
    columns = tiling.column_numbers(program.number)
    count = tiling.height
    end = (tiling.band(program.number) + 1) * tiling.rows
    is_start = started < count

    def continues(distance: jax.Array) -> jax.Array:
        later = positions + distance
        return is_start & (later < end) & (_run_at(program, runs, later) == started)

    def add_next(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        distance, total = state
        terms = _read_terms(program, runs, positions + distance, columns, continues(distance))
        return distance + 1, total + terms

    state = jnp.ones((), jnp.int32), _read_terms(program, runs, positions, columns, is_start)
    _, total = lax.while_loop(
        lambda state: continues(state[0]).astype(jnp.int32).max() > 0, add_next, state
    )

    if count <= tiling.rows:
        return total

    last = jnp.where(is_start, started, -1).max()
    segment = segment_length(count)
    depth = max(1, _READ_ELEMENTS // tiling.columns)
    depth = min(depth, segment)
    next_segment = lax.div(end + (segment - 1), jnp.int32(segment))
    rest = _sum_terms(program, runs, last, end, next_segment * segment, depth, columns)
    if runs.carries is not None:
        rest += _sum_carries(program, runs, last, next_segment, depth, columns)
    return jnp.where(started == last, total + rest, total)


def _run_at(program: Program, runs: Runs[Ref], positions: jax.Array) -> jax.Array:
    """Past the end this is the number of positions, as it is for an empty slot."""
    (count,) = runs.run.shape
    return program.load(runs.run, (positions,), positions < count, count)


def _read_terms(
    program: Program, runs: Runs[Ref], positions: jax.Array, columns: jax.Array, wanted: jax.Array
) -> jax.Array:
    """The terms at the ``wanted`` sorted positions, and zeros at the others."""
    height, width = runs.values.shape
    # Not masked by `wanted`, so that this load need not wait for the one that decides it.
    slots = program.load(runs.order, (positions,), positions < runs.order.shape[0])
    picks = slots
    if runs.picks is not None:
        picks = jnp.minimum(jnp.maximum(program.load(runs.picks, (slots,), wanted), 0), height - 1)
    terms = program.load(runs.values, (picks, columns), wanted & (columns < width))
    terms = terms.astype(accumulator_dtype(terms.dtype))
    if runs.weights is None:
        return terms
    return terms * program.load(runs.weights, (slots,), wanted).astype(terms.dtype)


def _sum_terms(
    program: Program,
    runs: Runs[Ref],
    run: jax.Array,
    first: jax.Array,
    end: jax.Array,
    depth: int,
    columns: jax.Array,
) -> jax.Array:
    """The sum of the terms of ``run`` from position ``first`` to ``end``, as one row."""

    def belongs(positions: jax.Array) -> jax.Array:
        is_live = run < runs.run.shape[0]
        return is_live & (positions < end) & (_run_at(program, runs, positions) == run)

    def read(positions: jax.Array) -> jax.Array:
        return _read_terms(program, runs, positions, columns, belongs(positions))

    zeros = jnp.zeros(columns.shape, accumulator_dtype(runs.values.dtype))
    return _sum_while(belongs, read, first, depth, zeros)


def _sum_carries(
    program: Program,
    runs: Runs[Ref],
    run: jax.Array,
    first: jax.Array,
    depth: int,
    columns: jax.Array,
) -> jax.Array:
    """The sum of the carries of ``run`` from segment ``first`` on, as one row."""
    carries = runs.carries
    segment = segment_length(runs.run.shape[0])
    assert carries is not None

    def belongs(segments: jax.Array) -> jax.Array:
        return _run_at(program, runs, segments * segment) == run

    def read(segments: jax.Array) -> jax.Array:
        wanted = belongs(segments) & (columns < carries.shape[1])
        return program.load(carries, (segments - 1, columns), wanted)

    return _sum_while(belongs, read, first, depth, jnp.zeros(columns.shape, carries.dtype))


def _sum_while(
    belongs: Callable[[jax.Array], jax.Array],
    read: Callable[[jax.Array], jax.Array],
    first: jax.Array,
    depth: int,
    zeros: jax.Array,
) -> jax.Array:
    """Sum ``read(items)``, ``depth`` items at a time, until the next item no longer ``belongs``."""

    def add(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        item, total = state
        tile = read((item + lax.iota(jnp.int32, depth))[:, None])
        return item + depth, total + tile.sum(0)[None]

    # Carrying the condition in the state would hide its load, but crashes JAX 0.10.2's Triton.
    return lax.while_loop(lambda state: belongs(state[0]), add, (first, zeros))[1]
