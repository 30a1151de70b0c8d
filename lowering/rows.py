"""Reading and writing whole rows by number."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxops._compat import CPU_WIDENS_BFLOAT16_SCATTER
from jaxops.lowering.numerics import from_bits, is_narrow_float, per_row, to_bits
from jaxops.lowering.target import Target


def is_live(rows: jax.Array, height: Any) -> jax.Array:
    return (rows >= 0) & (rows < height)


def masked(keep: jax.Array, value: jax.Array, other: Any = 0) -> jax.Array:
    """``value`` with ``other`` in the rows not kept, whatever they held."""
    return jnp.where(per_row(keep, value.ndim), value, jnp.asarray(other, value.dtype))


def take(table: jax.Array, rows: jax.Array) -> jax.Array:
    """``table[rows]``. A row out of range reads some row, which the caller must discard."""
    if table.shape[0] == 0:
        return jnp.zeros((*rows.shape, *table.shape[1:]), table.dtype)
    return table.at[rows].get(mode="clip", wrap_negative_indices=False)


def scatter_add(table: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
    """Add each value to its row, dropping rows out of range."""
    return table.at[rows].add(value, mode="drop", wrap_negative_indices=False)


def is_widened(dtype: Any, target: Target) -> bool:
    """Whether XLA would convert a whole array of ``dtype`` to write to a part of it."""
    if not target.cpu or not is_narrow_float(dtype) or dtype == jnp.float16:
        return False
    return CPU_WIDENS_BFLOAT16_SCATTER or dtype != jnp.bfloat16


def scatter_widens(table: jax.Array, target: Target) -> bool:
    """Whether `put` avoids a scatter for that reason."""
    return target.tuned_cpu and is_widened(table.dtype, target) and table.size > 0


def put(table: jax.Array, rows: jax.Array, value: jax.Array, target: Target) -> jax.Array:
    """Overwrite rows, which must be distinct where in range, and drop the others."""
    if not scatter_widens(table, target):
        return table.at[rows].set(value, mode="drop", wrap_negative_indices=False)
    # One pass over the bits, in place. LLVM skips the rows that keep their value.
    count = rows.shape[0]
    numbers = jnp.arange(count, dtype=jnp.uint16 if count < 2**16 else jnp.int32)
    slots = put(jnp.full(table.shape[:1], count, numbers.dtype), rows, numbers, target)
    (bits,) = fence([to_bits(value)], target)
    fresh = per_row(slots < count, table.ndim)
    return from_bits(jnp.where(fresh, take(bits, slots), to_bits(table)), table.dtype)


def fence(values: list[jax.Array], target: Target) -> list[jax.Array]:
    """The same values, all computed before any is used.

    XLA copies a donated table unless every read of it provably precedes the write.
    """
    if not target.cpu:
        return lax.optimization_barrier(values)
    # XLA:CPU drops an optimization barrier before it fuses, but keeps a call.
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lambda same: same)(values)
