"""Reducing each sequence of a ragged array to one row."""

import jax
import jax.numpy as jnp

from jaxops.lowering import pooling
from jaxops.lowering.numerics import accumulator
from jaxops.lowering.rows import masked, take
from jaxops.lowering.target import Target


def end_rows(offsets: jax.Array, mode: str) -> jax.Array:
    """The first or last row of each sequence, or -1 if it is empty."""
    starts, ends = offsets[:-1], offsets[1:]
    return jnp.where(ends > starts, starts if mode == "first" else ends - 1, -1)


def sequence_pool(
    x: jax.Array, offsets: jax.Array, *, mode: str, target: Target | None = None
) -> jax.Array:
    """An empty sequence gives zeros. This is also the form that derivatives are taken of."""
    offsets = pooling.clean_offsets(offsets, x.shape[0])
    if mode in ("first", "last"):
        rows = end_rows(offsets, mode)
        return masked(rows >= 0, take(x, rows))
    segment = pooling.segments(offsets, x.shape[0])
    return pooling.pool(x.astype(accumulator(x.dtype)), segment, offsets.size - 1, mode).astype(
        x.dtype
    )
