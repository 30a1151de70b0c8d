"""Reducing each sequence of a ragged array to one row."""

import jax

from jaxops._base.pooling import pool_sequences
from jaxops._base.target import Target


def sequence_pool(x: jax.Array, offsets: jax.Array, *, mode: str, target: Target) -> jax.Array:
    return pool_sequences(x, offsets, mode=mode)
