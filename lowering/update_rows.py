"""Running an optimizer's row program on the touched rows of its state."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._row_program import RowProgram
from jaxops.lowering.rows import fence, is_live, masked, put, scatter_widens, take
from jaxops.lowering.target import Target

Arrays = tuple[jax.Array, ...]

# Elements of gradient in one chunk on a CPU: its temporaries stay in the L2 cache.
_CHUNK = 2**14
# With fewer chunks than this, a loop saves less than it costs to compile.
_MIN_CHUNKS = 8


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
        update, fresh = program(
            grad, [take(x, rows) for x in state], [take(x, rows) for x in read], shared
        )
        update, *fresh = fence([masked(is_live(rows, height), update), *fresh], target)
        return update, *(put(x, rows, new, target) for x, new in zip(state, fresh))

    rows, grad = target.on_every_device(rows), target.on_every_device(grad)
    if not target.tuned_cpu or any(scatter_widens(x, target) for x in state):
        return run(rows, grad, state)
    slots, size = rows.shape[0], max(1, _CHUNK // max(1, math.prod(grad.shape[1:])))
    if slots < _MIN_CHUNKS * size or not grad.dtype == program.update_dtype == jnp.float32:
        return run(rows, grad, state)

    # Updates overwrite the gradient, whose empty slots are zero already.
    def chunk(carry: tuple[jax.Array, jax.Array, Arrays]) -> tuple[jax.Array, jax.Array, Arrays]:
        done, buffer, state = carry
        start = jnp.minimum(done, slots - size)
        pending = start + lax.iota(jnp.int32, size) >= done
        some = jnp.where(pending, lax.dynamic_slice_in_dim(rows, start, size), height)
        before = lax.dynamic_slice_in_dim(buffer, start, size)
        update, *fresh = run(some, before, state)
        buffer = lax.dynamic_update_slice_in_dim(buffer, masked(pending, update, before), start, 0)
        return done + size, buffer, tuple(fresh)

    first, end = (jnp.sum(rows < bound, dtype=jnp.int32) for bound in (0, height))
    _, update, state = lax.while_loop(lambda carry: carry[0] < end, chunk, (first, grad, state))
    return update, *state
