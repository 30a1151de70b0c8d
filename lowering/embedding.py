"""Row lookup, and its row-sparse gradient."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.lowering import pairs
from jaxops.lowering.dequantize_log import dequantize_log
from jaxops.lowering.numerics import missing, saturate
from jaxops.lowering.rows import masked, take
from jaxops.lowering.target import Target


def wanted(ids: jax.Array, padding_idx: int) -> jax.Array:
    """Which int32 ids name a row, whether or not the table has it."""
    return ids >= 0 if padding_idx < 0 else (ids >= 0) & (ids != padding_idx)


def gradient_rows(ids: jax.Array, height: Any, padding_idx: int) -> jax.Array:
    """The row that each id sends its gradient to, or ``height`` for none."""
    ids = saturate(ids)
    return jnp.where(wanted(ids, padding_idx) & (ids < height), ids, height)


def embedding(
    ids: jax.Array,
    table: jax.Array,
    dictionary: jax.Array | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
    target: Target,
) -> jax.Array:
    ids = saturate(ids)
    asked = wanted(ids, padding_idx)
    found = asked & (ids < table.shape[0])

    def blank_the_rest(rows: jax.Array) -> jax.Array:
        if not nan_past_end:
            return masked(found, rows)
        return masked(found, rows, masked(asked, jnp.full(rows.shape, missing(rows.dtype))))

    if dictionary is None:
        return pairs.compute(lambda x: blank_the_rest(take(x, ids)), table, ids.size, target)
    codes = pairs.take_rows(table, ids, target)
    rows = dequantize_log(codes, dictionary, nan_past_end=nan_past_end, target=target)
    return blank_the_rest(rows)


def embedding_grad_sparse(
    rows: jax.Array, out_grad: jax.Array, *, height: int, target: Target
) -> jax.Array:
    return masked(rows < height, out_grad).reshape(rows.size, *out_grad.shape[rows.ndim :])
