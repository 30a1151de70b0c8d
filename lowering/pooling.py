"""Reducing runs of rows, in the plain form that defines the derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.lowering.numerics import per_row, saturate
from jaxops.lowering.rows import masked, scatter_add, take


def clean_offsets(offsets: jax.Array, count: Any) -> jax.Array:
    """Offsets within ``count`` items and never decreasing, which traced ones need not be."""
    return lax.cummax(jnp.clip(saturate(offsets), 0, count))


def segments(offsets: jax.Array, count: Any) -> jax.Array:
    """For each item, the number of its run; -1 before the first, one too many after the last."""
    ones = jnp.ones_like(offsets)
    begun = scatter_add(jnp.zeros_like(offsets, shape=(count,)), offsets, ones)
    return lax.cumsum(begun) - 1


def sizes(segment: jax.Array, runs: Any) -> jax.Array:
    return scatter_add(jnp.zeros_like(segment, shape=(runs,)), segment, jnp.ones_like(segment))


def lowest(dtype: Any) -> Any:
    return -jnp.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min


def finish(total: jax.Array, size: jax.Array, mode: str) -> jax.Array:
    """The pooled rows, from each run's sum or maximum and its size."""
    if mode == "sum":
        return total
    if mode == "max":
        return masked(size > 0, total)
    divisor = per_row(jnp.maximum(size, 1), total.ndim).astype(total.dtype)
    return total / (divisor if mode == "mean" else jnp.sqrt(divisor))


def pool(rows: jax.Array, segment: jax.Array, runs: Any, mode: str) -> jax.Array:
    """Pool the rows of each segment in ``[0, runs)``. The first maximum takes the gradient."""
    shape = (runs, *rows.shape[1:])
    if mode != "max" or rows.shape[0] == 0:
        total = scatter_add(jnp.zeros_like(rows, shape=shape), segment, rows)
        return finish(total, sizes(segment, runs), mode)
    options: Any = dict(mode="drop", wrap_negative_indices=False)
    fixed, count = lax.stop_gradient(rows), rows.shape[0]
    top = jnp.full_like(fixed, lowest(rows.dtype), shape=shape).at[segment].max(fixed, **options)
    wins = (fixed == take(top, segment)) | (fixed != fixed)
    numbers = jnp.where(wins, lax.broadcasted_iota(jnp.int32, rows.shape, 0), count)
    first = jnp.full_like(numbers, count, shape=shape).at[segment].min(numbers, **options)
    return jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0)
