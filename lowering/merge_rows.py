"""Summing the values of duplicate rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.lowering import chunks, pairs
from jaxops.lowering.numerics import accumulator, per_row
from jaxops.lowering.rows import fence, is_live, masked, put, scatter_add, take
from jaxops.lowering.sorting import sort
from jaxops.lowering.target import Target

# Merging in place takes one more pass, and one buffer fewer. That pays once the buffers are so
# large that the allocator maps fresh pages for them at every step.
_IN_PLACE_BYTES = 2**23


class Runs(NamedTuple):
    """Slots sorted by row, stably. A run is a stretch of equal rows.

    Attributes:
        rows: The merged rows: ascending and distinct, then ``height``.
        order: For each sorted position, the slot that it came from.
        run: For each sorted position, the number of its run; the slot count if it is empty.
    """

    rows: jax.Array
    order: jax.Array
    run: jax.Array


def find_runs(rows: jax.Array, *, height: int, target: Target) -> Runs:
    count = rows.shape[0]
    if count == 0:
        return Runs(rows, rows, rows)
    rows = jnp.where(is_live(rows, height), target.on_every_device(rows), height)
    rows, order = sort(rows, height, target)
    starts = (rows != _previous(rows)).astype(jnp.int32)
    run = jnp.where(rows < height, lax.cumsum(starts) - 1, count).astype(jnp.int32)
    return Runs(put(jnp.full_like(rows, height), run, rows, target), order, run)


def merge_rows(order: jax.Array, run: jax.Array, value: jax.Array, *, target: Target) -> jax.Array:
    """The sum of each run's values, then zeros."""
    if value.shape[0] == 0:
        return value
    wide = target.on_every_device(value).astype(accumulator(value.dtype))
    is_large = target.tuned_cpu and wide.nbytes > _IN_PLACE_BYTES
    if is_large and (size := chunks.rows_in_chunk(wide.shape)):
        ordered = pairs.compute(
            lambda x: masked(run < run.size, take(x, order)), wide, run.size, target
        )
        total = _compact(run, ordered, size, target)
    elif target.cpu or target.symbolic:
        total = scatter_add(jnp.zeros_like(wide), run_of_each_slot(order, run), wide)
    else:
        total = _sum_runs_in_order(run, take(wide, order))
    return total.astype(value.dtype)


def run_of_each_slot(order: jax.Array, run: jax.Array) -> jax.Array:
    return put(jnp.zeros_like(run), order, run, Target())


def _compact(run: jax.Array, value: jax.Array, size: int, target: Target) -> jax.Array:
    """Sum sorted values within their own buffer, the only one of its size that a merge needs.

    A run's number is never past its position, so each chunk is added to rows already emptied.
    """

    def chunk(start: jax.Array, pending: jax.Array, value: jax.Array) -> jax.Array:
        (before,) = fence([chunks.read(value, start, size)], target)
        value = chunks.write(value, start, masked(~pending, before))
        return scatter_add(value, jnp.where(pending, chunks.read(run, start, size), -1), before)

    end = jnp.sum(run < run.size, dtype=jnp.int32)
    return chunks.for_chunks(chunk, value, first=0, end=end, slots=run.size, size=size)


def _sum_runs_in_order(run: jax.Array, value: jax.Array) -> jax.Array:
    """A segmented scan, for platforms whose scatter-add is atomic and so in no fixed order."""

    def combine(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        same = per_row(left[0] == right[0], value.ndim)
        return right[0], jnp.where(same, left[1] + right[1], right[1])

    _, sums = lax.associative_scan(combine, (run, value))
    numbers = lax.iota(jnp.int32, value.shape[0])
    last = jnp.full_like(numbers, -1).at[run].max(numbers, mode="drop")
    return masked(last >= 0, take(sums, last))


def _previous(rows: jax.Array) -> jax.Array:
    return lax.pad(rows, jnp.int32(-1), [(1, -1, 0)])
