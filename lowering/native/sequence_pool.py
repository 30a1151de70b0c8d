"""Reducing each sequence of a ragged array to one row."""

import jax

from jaxops._base.ragged import end_rows
from jaxops._base.target import Target
from jaxops.lowering.native.embedding import embedding
from jaxops.lowering.native.pooling import pool
from jaxops.lowering.native.runtime.processor import float_refusal

_ENDS = ("first", "last")


def refusal(x: jax.Array, offsets: jax.Array, *, mode: str, target: Target) -> str | None:
    return None if mode in _ENDS else float_refusal(x.dtype)


def sequence_pool(x: jax.Array, offsets: jax.Array, *, mode: str, target: Target) -> jax.Array:
    if mode not in _ENDS:
        return pool(x, offsets, mode=mode, target=target)
    rows = end_rows(offsets, x.shape[0], mode)
    return embedding(rows, x, None, padding_idx=-1, nan_past_end=True, target=target)
