"""Working through a list of rows on a CPU, a cache-sized chunk at a time."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

State = TypeVar("State")

_ELEMENTS = 2**16
# With fewer chunks than this, a loop saves less than it costs to compile.
_MIN_CHUNKS = 4


def rows_in_chunk(shape: tuple[int, ...]) -> int | None:
    """How many rows of an array make a chunk, or None if it is better not to loop."""
    size = max(1, _ELEMENTS // max(1, math.prod(shape[1:])))
    return size if _MIN_CHUNKS * size <= shape[0] < 2**31 - size else None


def for_chunks(
    body: Callable[[jax.Array, jax.Array, State], State],
    state: State,
    *,
    first: jax.Array | int,
    end: jax.Array | int,
    slots: int,
    size: int,
) -> State:
    """Call ``body(start, pending, state)`` until the slots from ``first`` to ``end`` are covered.

    The last chunk moves back to fit in ``slots``, so ``pending`` says which of its slots are new.
    """

    def step(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        done, state = carry
        start = jnp.minimum(done, slots - size)
        return done + size, body(start, start + lax.iota(jnp.int32, size) >= done, state)

    return lax.while_loop(lambda carry: carry[0] < end, step, (jnp.int32(first), state))[1]


def read(x: jax.Array, start: jax.Array, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)


def write(x: jax.Array, start: jax.Array, chunk: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(x, chunk, start, 0, allow_negative_indices=False)
