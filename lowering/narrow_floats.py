"""Writing to part of an array whose dtype XLA:CPU cannot compute in."""

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import cpu_widens_writes, from_bits, to_bits
from jaxops._base.rows import per_row, scatter_set, take
from jaxops._base.target import Target
from jaxops.lowering.fence import fence


def is_widened(x: jax.Array, target: Target) -> bool:
    """Whether XLA would convert the whole of ``x`` to float32 to write to a part of it."""
    return target.cpu and cpu_widens_writes(x.dtype)


def put(table: jax.Array, rows: jax.Array, value: jax.Array, target: Target) -> jax.Array:
    """`scatter_set`, but with no widened copy of the table."""
    one_known_example = target.examples is None and not target.symbolic
    if not (one_known_example and is_widened(table, target) and table.size):
        return scatter_set(table, rows, value)
    # One pass over the bits, in place. LLVM skips the rows that keep their value.
    count = rows.shape[0]
    numbers = jnp.arange(count, dtype=jnp.uint16 if count < 2**16 else jnp.int32)
    slots = scatter_set(jnp.full(table.shape[:1], count, numbers.dtype), rows, numbers)
    (bits,) = fence([to_bits(value)], target)
    fresh = per_row(slots < count, table.ndim)
    return from_bits(jnp.where(fresh, take(bits, slots), to_bits(table)), table.dtype)
