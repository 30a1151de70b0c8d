"""Running an optimizer's row program on the touched rows of its state."""

import jax
import jax.numpy as jnp

from jaxops._row_program import RowProgram
from jaxops.lowering import chunks, pairs
from jaxops.lowering.rows import fence, is_live, is_widened, masked, put
from jaxops.lowering.target import Target

Arrays = tuple[jax.Array, ...]


def update_rows(
    rows: jax.Array,
    grad: jax.Array,
    state: Arrays,
    read: Arrays,
    shared: Arrays,
    *,
    height: int,
    program: RowProgram,
    target: Target,
) -> Arrays:
    """The update of each slot, then the new state. ``rows`` must be merged."""

    def run(rows: jax.Array, grad: jax.Array, state: Arrays) -> Arrays:
        def gather(tables: Arrays) -> list[jax.Array]:
            return [pairs.take_rows(x, rows, target) for x in tables]

        update, fresh = program(grad, gather(state), gather(read), shared)
        update, *fresh = fence([masked(is_live(rows, height), update), *fresh], target)
        return update, *(put(x, rows, new, target) for x, new in zip(state, fresh))

    rows, grad = target.on_every_device(rows), target.on_every_device(grad)
    size = chunks.rows_in_chunk(grad.shape) if target.tuned_cpu else None
    in_place = grad.dtype == program.update_dtype and not is_widened(grad.dtype, target)
    if size is None or not in_place or any(is_widened(x.dtype, target) for x in state):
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
