"""Reading and writing whole rows by number, and telling which numbers name a row."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops._base.dtypes import saturate_to_int32
from jaxops._jax.shapes import Dim


def is_live(rows: jax.Array, height: Dim) -> jax.Array:
    """Which slots name a row of the table. The others are empty."""
    return (rows >= 0) & (rows < height)


def names_row(ids: jax.Array, padding_idx: int) -> jax.Array:
    """Which int32 ids are neither negative nor padding. They may still be past the table's end."""
    return ids >= 0 if padding_idx < 0 else (ids >= 0) & (ids != padding_idx)


def without_padding(ids: jax.Array, padding_idx: int) -> jax.Array:
    """int32 ids with -1 in place of padding."""
    return ids if padding_idx < 0 else jnp.where(ids == padding_idx, -1, ids)


def gradient_rows(ids: jax.Array, height: Dim, padding_idx: int) -> jax.Array:
    """The row that each id sends its gradient to, or ``height`` for none."""
    ids = saturate_to_int32(ids)
    return jnp.where(names_row(ids, padding_idx) & (ids < height), ids, height)


def per_row(x: jax.Array, rank: int) -> jax.Array:
    """``x`` with trailing axes of length one up to ``rank``, to broadcast along each row."""
    return lax.expand_dims(x, range(x.ndim, rank))


def masked(keep: jax.Array, value: jax.Array, other: ArrayLike = 0) -> jax.Array:
    """``value`` with ``other`` in the rows not kept, whatever they held."""
    return jnp.where(per_row(keep, value.ndim), value, jnp.asarray(other, value.dtype))


def take(table: jax.Array, rows: jax.Array) -> jax.Array:
    """``table[rows]``. A row out of range reads some row, which the caller must discard."""
    if table.shape[0] == 0:
        return jnp.zeros((*rows.shape, *table.shape[1:]), table.dtype)
    return table.at[rows].get(mode="clip", wrap_negative_indices=False)


def scatter_add(table: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
    """Add each value to its row, dropping rows out of range."""
    return table.at[rows].add(value, mode="drop", wrap_negative_indices=False)


def scatter_set(table: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
    """Overwrite rows, which must be distinct where in range, and drop the others."""
    return table.at[rows].set(value, mode="drop", wrap_negative_indices=False)
