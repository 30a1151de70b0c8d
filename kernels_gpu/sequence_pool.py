"""Reducing each sequence of a ragged array to one row."""

from typing import Any

import jax

from jaxops._base.ragged import clean_offsets, end_rows
from jaxops.kernels_gpu.embedding import embedding
from jaxops.kernels_gpu.pooling import pool
from jaxops.kernels_gpu.runtime.pallas import FLOATS, INTEGERS

DTYPES = FLOATS | INTEGERS


def refusal(x: Any, offsets: Any, *, mode: str) -> str | None:
    return None if x.dtype.name in FLOATS else "the kernel does not pool integers"


def sequence_pool(x: jax.Array, offsets: jax.Array, *, mode: str, interpret: bool) -> jax.Array:
    offsets = clean_offsets(offsets, x.shape[0])
    if mode in ("first", "last"):
        rows = end_rows(offsets, mode)
        return embedding(rows, x, None, padding_idx=-1, nan_past_end=False, interpret=interpret)
    return pool("sequence_pool", x, offsets, None, None, None, mode, interpret)
