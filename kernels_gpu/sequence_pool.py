"""Reducing each sequence of a ragged array to one row."""

import jax

from jaxops._base.ragged import end_rows, marked_offsets
from jaxops.kernels_gpu.embedding import embedding
from jaxops.kernels_gpu.pooling import pool
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Route
from jaxops.kernels_gpu.runtime.tiles import count_refusal

DTYPES = FLOATS | INTEGERS


def refusal(x: jax.Array, offsets: jax.Array, *, mode: str) -> str | None:
    if x.dtype.name not in FLOATS:
        return "the kernel does not pool integers"
    return count_refusal(x.shape[0])


def sequence_pool(x: jax.Array, offsets: jax.Array, *, mode: str, route: Route) -> jax.Array:
    if mode in ("first", "last"):
        rows = end_rows(offsets, x.shape[0], mode)
        return embedding(rows, x, None, padding_idx=-1, nan_past_end=True, route=route)
    return pool("sequence_pool", x, marked_offsets(offsets, x.shape[0]), mode=mode, route=route)
