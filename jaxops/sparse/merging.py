"""Summing the duplicate rows of a row-sparse array, as late as possible."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.summation import Slots, Summands, Sums, Terms
from jaxops.primitives.merge_selected_rows import merge_selected_rows_p, sum_duplicates
from jaxops.sparse.parts import Parts
from jaxops.sparse.sums import is_scattered, merged_leaves, planned, unmerged_leaves


def merge(x: Parts) -> Parts:
    """Sum duplicate rows. See `SelectedRows.merge`."""
    if x.merged:
        return x.with_slots(x.rows, x.value, merged=True)
    if is_scattered(x.rows, x.height):
        return x.with_slots(*merged_leaves(summands_of(x), x.height, x.rows.size), merged=True)

    def merge_one(rows: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sum_duplicates(rows, value, x.height)[:2]

    return x.with_slots(*x.over_batch(merge_one)(x.rows, x.value), merged=True)


def from_slots(slots: Slots, height: int, dtype: DTypeLike) -> Parts:
    """Merge ``slots``, keeping their number, and round each sum once to ``dtype``."""
    rows, terms = slots
    return from_summands(planned(rows, terms, height), height, rows.size, dtype)


def from_summands(summands: Summands, height: int, slots: int, dtype: DTypeLike) -> Parts:
    """Merge ``summands`` into ``slots`` slots. Under a trace, keep them as `Parts.summands`."""
    rows, value = merged_leaves(summands, height, slots)
    # In eager mode the sums are already computed, so keeping the summands would only waste memory.
    hint = summands if isinstance(value, jax.core.Tracer) else None
    return Parts(rows, height, value.astype(dtype), merged=True, summands=hint)


def merged_when_read(x: Parts) -> Parts:
    """Like `merge`, but under ``jit`` the sums are dead code if only an optimizer reads them."""
    if x.merged or x.rows.ndim > 1:
        return merge(x)
    return from_slots((x.rows, Terms(x.value)), x.height, x.dtype).like(x)


def summands_of(x: Parts) -> Summands:
    """The cheapest form of the distinct rows and their sums. ``x`` must have no batch axes."""
    if x.summands is not None:
        return x.summands
    if x.merged and not is_scattered(x.rows, x.height):
        return Sums(x.rows, x.value, None)
    return planned(x.rows, Terms(x.value), x.height)


def unmerged(x: Parts) -> Parts:
    """The slots of ``x`` before merging, if they are known, so that a scatter-add needs no sort."""
    if x.summands is None or x.summands.values.dtype != x.dtype:
        return x
    leaves = unmerged_leaves(x.summands, x.height)
    return x if leaves is None else x.with_slots(*leaves)


def wide_sums(x: Parts) -> Parts:
    """Merge ``x``, and leave the sums of 16-bit values in float32."""
    wide = accumulator_dtype(x.dtype)
    if wide == x.dtype:
        return merge(x)
    if x.summands is None:
        return merge(replace(x, value=x.value.astype(wide)))
    summands = x.summands._replace(values=x.summands.values.astype(wide))
    sums = from_summands(summands, x.height, x.rows.size, wide)
    return x.with_slots(sums.rows, sums.value, merged=True)


def summed(x: Parts) -> Parts:
    """Like `wide_sums`, but keep the finished sums as `Parts.summands`.

    These have at most ``height`` slots, so they are shorter than ``value`` if the batch is larger
    than the table.
    """
    if not isinstance(x.summands, Sums):
        return wide_sums(x)
    rows, values, summation = x.summands
    values = values.astype(accumulator_dtype(x.dtype))
    if summation is not None:
        values = merge_selected_rows_p(values, summation, slots=rows.size)
    sums = from_summands(Sums(rows, values, None), x.height, x.rows.size, values.dtype)
    return replace(x.with_slots(sums.rows, sums.value, merged=True), summands=sums.summands)


def summed_values(x: Parts) -> jax.Array:
    """The values of a result of `summed`, without any padding beyond ``height`` slots."""
    return x.value if x.summands is None else x.summands.values


def first_of_each_row(x: Parts) -> Parts:
    """Keep the first slot of each row, and make its later slots empty."""
    if x.merged or x.rows.size == 0:
        return x
    summands = summands_of(x)
    if isinstance(summands, Sums) and summands.summation is not None:
        is_first = summands.summation.run_of_first_slots() >= 0
        return x.with_slots(jnp.where(is_first, x.rows, x.height), x.value)
    # Merging scattered slots leaves each row in the first of its slots.
    return x.with_slots(merge(x).rows, x.value)
