"""Reducing runs of rows, in the plain form that defines the derivatives."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.ragged import clean_offsets, end_rows, mask_spoiled, segments, sizes
from jaxops._base.rows import masked, per_row, scatter_add, take
from jaxops._jax.shapes import Dim


def lowest(dtype: DTypeLike) -> float:
    """The value that no maximum is below."""
    return -jnp.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min


def finish(total: jax.Array, size: jax.Array, mode: str) -> jax.Array:
    """The pooled rows, from each run's sum or maximum and its size."""
    if mode == "sum":
        return total
    if mode == "max":
        return masked(size > 0, total)
    divisor = per_row(jnp.maximum(size, 1), total.ndim).astype(total.dtype)
    return total / (divisor if mode == "mean" else jnp.sqrt(divisor))


def pool(rows: jax.Array, segment: jax.Array, runs: Dim, mode: str) -> jax.Array:
    """Pool the rows of each segment in ``[0, runs)``. The first maximum takes the gradient."""
    shape = (runs, *rows.shape[1:])
    if mode != "max" or rows.shape[0] == 0:
        total = scatter_add(jnp.zeros_like(rows, shape=shape), segment, rows)
        return finish(total, sizes(segment, runs), mode)
    fixed, count = lax.stop_gradient(rows), rows.shape[0]
    top = jnp.full_like(fixed, lowest(rows.dtype), shape=shape)
    top = top.at[segment].max(fixed, mode="drop", wrap_negative_indices=False)
    wins = (fixed == take(top, segment)) | (fixed != fixed)
    numbers = jnp.where(wins, lax.broadcasted_iota(jnp.int32, rows.shape, 0), count)
    first = jnp.full_like(numbers, count, shape=shape)
    first = first.at[segment].min(numbers, mode="drop", wrap_negative_indices=False)
    return jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0)


def weigh(rows: jax.Array, weights: jax.Array | None, counted: jax.Array) -> jax.Array:
    """Rows in the dtype of their sum, times their weights. Rows not counted have weight zero."""
    rows = rows.astype(accumulator_dtype(rows.dtype))
    if weights is None:
        return rows
    return rows * per_row(masked(counted, weights), rows.ndim).astype(rows.dtype)


def pool_sequences(x: jax.Array, offsets: jax.Array, *, mode: str) -> jax.Array:
    """One row for each sequence of ``x``. An empty sequence gives zeros."""
    count = x.shape[0]
    if mode in ("first", "last"):
        rows = end_rows(offsets, count, mode)
        pooled = masked(rows >= 0, take(x, rows))
    else:
        segment = segments(clean_offsets(offsets, count), count)
        pooled = pool(x.astype(accumulator_dtype(x.dtype)), segment, offsets.size - 1, mode)
    return mask_spoiled(pooled.astype(x.dtype), offsets, count)
