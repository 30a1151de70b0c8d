"""Running an optimizer's row program on the touched rows of its state."""

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rounding import Places
from jaxops._base.row_program import Arrays, RowOperands, RowProgram
from jaxops._base.rows import is_live, masked, take
from jaxops._base.summation import Sums
from jaxops._base.target import Target
from jaxops.lowering import chunks, small_tables
from jaxops.lowering.fence import fence
from jaxops.lowering.merge_selected_rows import merge_selected_rows
from jaxops.lowering.narrow_floats import is_widened, put


def update_rows(
    operands: RowOperands, *, height: int, program: RowProgram, target: Target
) -> Arrays:
    rows, state = target.on_every_device(operands.grad.rows), operands.state
    grad = target.on_every_device(_summed(operands.grad, height, target))

    def run(rows: jax.Array, grad: jax.Array, state: Arrays) -> tuple[Arrays, Arrays]:
        """The update, in a tuple that is empty if there is none, and the new state."""
        old, read = ([take(x, rows) for x in tables] for tables in (state, operands.read))
        update, fresh = program(grad, old, read, operands.shared, Places.of(rows, grad.shape[1:]))
        updates = [] if update is None else [masked(is_live(rows, height), update)]
        results = fence([*updates, *fresh], target)
        written = (put(x, rows, new, target) for x, new in zip(state, results[len(updates) :]))
        return tuple(results[: len(updates)]), tuple(written)

    size = chunks.rows_in_chunk(grad.shape) if target.plain_cpu else None
    in_place = grad.dtype == program.update_dtype and not is_widened(grad, target)
    if size is None or not in_place or any(is_widened(x, target) for x in state):
        updates, state = run(rows, grad, state)
        return *updates, *state

    # Updates overwrite the gradient, whose empty slots are zero already.
    def chunk(start: jax.Array, pending: jax.Array, carry: Arrays) -> Arrays:
        values, before = carry[0], chunks.read(carry[0], start, size)
        some = jnp.where(pending, chunks.read(rows, start, size), height)
        updates, fresh = run(some, before, carry[1:])
        for update in updates:
            values = chunks.write(values, start, masked(pending, update, before))
        return values, *fresh

    first, end = (jnp.sum(rows < bound, dtype=jnp.int32) for bound in (0, height))
    results = chunks.for_chunks(
        chunk, (grad, *state), first=first, end=end, slots=rows.size, size=size
    )
    return results[1:] if program.update is None else results


def _summed(grad: Sums, height: int, target: Target) -> jax.Array:
    """A value for each row, in float32 or wider if it had to be summed."""
    rows, values, summation = grad
    if summation is None:
        return values
    values = values.astype(accumulator_dtype(values.dtype))
    if small_tables.sums_without_sorting(summation, height, target):
        return small_tables.sums(rows, values, summation, height)
    return merge_selected_rows(values, summation, slots=rows.size, target=target)
