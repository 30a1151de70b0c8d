"""Running an optimizer's row program on the touched rows of its state."""

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rounding import Places
from jaxops._base.row_program import Arrays, RowProgram
from jaxops._base.rows import is_live, masked, take
from jaxops._base.summation import Summation
from jaxops._base.target import Target
from jaxops.lowering import chunks, small_tables
from jaxops.lowering.fence import fence
from jaxops.lowering.merge_selected_rows import merge_selected_rows
from jaxops.lowering.narrow_floats import is_widened, put


def update_rows(
    rows: jax.Array,
    grad: jax.Array,
    summation: Summation | None,
    state: Arrays,
    read: Arrays,
    shared: Arrays,
    *,
    height: int,
    program: RowProgram,
    target: Target,
) -> Arrays:
    def run(rows: jax.Array, grad: jax.Array, state: Arrays) -> Arrays:
        def gather(tables: Arrays) -> list[jax.Array]:
            return [take(x, rows) for x in tables]

        places = Places.of(rows, grad.shape[1:])
        update, fresh = program(grad, gather(state), gather(read), shared, places)
        update, *fresh = fence([masked(is_live(rows, height), update), *fresh], target)
        return update, *(put(x, rows, new, target) for x, new in zip(state, fresh))

    if summation is not None:
        grad = grad.astype(accumulator_dtype(grad.dtype))
    if summation is not None and small_tables.sums_without_sorting(summation, height, target):
        grad = small_tables.sums(rows, grad, summation, height)
    elif summation is not None:
        grad = merge_selected_rows(grad, summation, slots=rows.size, target=target)
    rows, grad = target.on_every_device(rows), target.on_every_device(grad)
    size = chunks.rows_in_chunk(grad.shape) if target.plain_cpu else None
    in_place = grad.dtype == program.update_dtype and not is_widened(grad, target)
    if size is None or not in_place or any(is_widened(x, target) for x in state):
        return run(rows, grad, state)

    # Updates overwrite the gradient, whose empty slots are zero already.
    def chunk(start: jax.Array, pending: jax.Array, carry: Arrays) -> Arrays:
        before = chunks.read(carry[0], start, size)
        some = jnp.where(pending, chunks.read(rows, start, size), height)
        update, *fresh = run(some, before, carry[1:])
        return chunks.write(carry[0], start, masked(pending, update, before)), *fresh

    first, end = (jnp.sum(rows < bound, dtype=jnp.int32) for bound in (0, height))
    return chunks.for_chunks(
        chunk, (grad, *state), first=first, end=end, slots=rows.size, size=size
    )
