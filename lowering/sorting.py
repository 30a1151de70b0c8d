"""Sorting row numbers, stably."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.rows import scatter_add, take
from jaxops._base.target import Target
from jaxops.lowering import chunks

# A radix sort takes 0.15 s longer to compile. From this count, a few hundred steps repay that.
_RADIX_COUNT = 2**13
_MAX_DIGIT_BITS = 12


def sort(rows: jax.Array, height: int, target: Target) -> tuple[jax.Array, jax.Array]:
    """``rows``, which are from 0 to ``height`` inclusive, in order, and where each one was."""
    count = rows.shape[0]
    if target.plain_cpu and count >= _RADIX_COUNT:
        return _radix_sort(rows, max(1, height.bit_length()))
    if not target.cpu:
        rows, order = lax.sort((rows, lax.iota(jnp.int32, count)), num_keys=1)
        return rows, order
    # XLA:CPU sorts one packed key four times as fast as a key with a payload.
    with jax.enable_x64(True):
        keys = lax.sort(rows.astype(jnp.int64) << 32 | lax.iota(jnp.int64, count), is_stable=False)
        return (keys >> 32).astype(jnp.int32), keys.astype(jnp.int32)


def _radix_sort(rows: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    passes = -(-bits // _MAX_DIGIT_BITS)
    digit_bits = -(-bits // passes)

    def by_digit(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rows, order = carry
        digits = (rows >> (i * digit_bits)) & (2**digit_bits - 1)
        moves = _counting_order(digits, 2**digit_bits)
        return take(rows, moves), take(order, moves)

    slots = lax.iota(jnp.int32, rows.size)
    return lax.fori_loop(jnp.int32(0), jnp.int32(passes), by_digit, (rows, slots))


def _counting_order(digits: jax.Array, base: int) -> jax.Array:
    """``argsort(digits)``.

    XLA:CPU compiles a loop to one native function if its body moves under a kilobyte, and runs it
    an operation at a time if not. So the body must stay scalar, which a test checks.
    """

    def place(slot: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        last, order = carry
        digit = chunks.read(digits, slot, 1)[0]
        last = chunks.write(last, digit, chunks.read(last, digit, 1) + 1)
        return last, chunks.write(order, chunks.read(last, digit, 1)[0], slot[None])

    sizes = scatter_add(jnp.zeros(base, jnp.int32), digits, jnp.ones_like(digits))
    # For each digit, the last position filled so far.
    start = lax.cumsum(sizes) - sizes - 1, jnp.zeros_like(digits)
    return lax.fori_loop(jnp.int32(0), jnp.int32(digits.size), place, start)[1]
