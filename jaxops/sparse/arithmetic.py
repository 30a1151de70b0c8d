"""Adding, scaling and casting row-sparse arrays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._base.rows import is_live, masked
from jaxops._base.summation import Sums
from jaxops._jax import sharding
from jaxops.primitives.add_rows import add_rows_p
from jaxops.primitives.update_table import add_stochastically
from jaxops.sparse.merging import merge, summands_of, unmerged, wide_sums
from jaxops.sparse.parts import Parts
from jaxops.sparse.roles import Role, greatest
from jaxops.sparse.sums import is_scattered


def map_values(fun: Callable[[jax.Array], jax.Array], x: Parts) -> Parts:
    """Apply an elementwise function to the live slots."""
    live = is_live(x.rows, x.height)
    # The inner mask keeps a NaN in an empty slot out of the derivatives of `fun`.
    value = masked(live, fun(masked(live, x.value)))
    return x.with_slots(jnp.where(live, x.rows, x.height), value, merged=x.merged)


def map_sums(fun: Callable[[jax.Array], jax.Array], x: Parts) -> Parts:
    """`map_values` for a result of `summed`.

    It also maps the summands, so the optimizer that follows can read them with no mask or padding.
    """
    summands = x.summands and x.summands.with_values(fun(x.summands.values))
    return replace(map_values(fun, x), summands=summands)


def scale(fun: Callable[..., jax.Array], x: Parts, scalar: ArrayLike) -> Parts:
    """Multiply or divide by a scalar."""
    if not (is_narrow_float(x.dtype) and jnp.result_type(x.value, scalar) == x.dtype):
        return map_values(lambda value: fun(value, scalar), x)
    # Scaled one at a time, 16-bit duplicates could each round to zero.
    factor = jnp.asarray(scalar, accumulator_dtype(x.dtype))
    return map_values(lambda value: fun(value, factor).astype(x.dtype), wide_sums(x))


def cast(x: Parts, dtype: np.dtype) -> Parts:
    """Cast the values. See `SelectedRows.astype`."""
    if dtype == x.dtype:
        return x
    if not all(jnp.issubdtype(each, jnp.inexact) for each in (x.dtype, dtype)):
        x = merge(x)
    elif is_narrow_float(dtype) or jnp.finfo(dtype).bits < jnp.finfo(x.dtype).bits:
        x = wide_sums(x)
    return map_values(lambda value: value.astype(dtype), x)


def concatenate(parts: Sequence[Parts]) -> Parts:
    """Add row-sparse arrays by concatenating their slots, without merging."""
    if len({x.levels for x in parts}) > 1 and len({x.shape for x in parts}) == 1:
        # The gradient of a stack that the loss does not read has no slots, and `levels` is None.
        parts = [x for x in parts if x.rows.size] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if (
            part.flat_shape != first.flat_shape
            or part.shape != first.shape
            or part.rows.ndim != first.rows.ndim
        ):
            raise ValueError(
                f"add: both SelectedRows must have one shape, got {first.shape} and {part.shape}"
            )
    splits = {(sharding.spec(x.rows), sharding.spec(x.value)[:1]) for x in parts}
    if splits == {(sharding.spec(first.rows),) * 2} and all(
        is_scattered(x.rows, x.height) for x in parts
    ):
        rows = sharding.join_within_shards([x.rows for x in parts])
        value = sharding.join_within_shards([x.value for x in parts])
    else:
        axis = first.rows.ndim - 1
        axes = (*sharding.spec(first.value)[:axis], None, *sharding.spec(first.value)[axis + 1 :])
        rows = jnp.concatenate([sharding.reshard(x.rows, axes[: axis + 1]) for x in parts], axis)
        value = jnp.concatenate([sharding.reshard(x.value, axes) for x in parts], axis)
    role = functools.reduce(greatest, (x.role for x in parts))
    step = functools.reduce(greatest, (x.step for x in parts))
    return Parts(rows, first.height, value, role, step, first.levels)


def to_dense(x: Parts) -> jax.Array:
    x = unmerged(x)

    def scatter(rows: jax.Array, value: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(sharding.unsplit(value), shape=(x.height, *value.shape[1:]))
        return add_rows_p(zeros, rows, value, merged=x.merged, onto_zeros=True)

    return x.over_batch(scatter)(x.rows, x.value).reshape(x.shape)


def add_to_dense(dense: jax.Array, x: Parts) -> jax.Array:
    """``dense + x``. An optimizer's update is added to a 16-bit table with stochastic rounding."""
    if x.fused is not None and x.fused.table is dense:
        return x.fused.total
    if dense.shape != x.shape:
        raise ValueError(
            f"add: an array added to a SelectedRows must have its shape {x.shape}, "
            f"got {dense.shape}. To broadcast, call .to_dense() first."
        )
    # A floating table is not promoted, because that would convert every row of a 16-bit table.
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in (dense.dtype, x.dtype)):
        dense = dense.astype(jnp.result_type(dense, x.value))
    if x.is_empty:
        return dense
    return _add_to_table(dense.reshape(x.flat_shape), x).reshape(x.shape)


def _add_to_table(dense: jax.Array, x: Parts) -> jax.Array:
    if x.role is Role.PLAIN or not is_narrow_float(dense.dtype):
        return _add_to_nearest(dense, x)
    if isinstance(x.role, Role):
        return _add_stochastically(dense, x)
    # The role is traced. Both additions run, and one of the two has only empty slots.
    x, is_plain = wide_sums(x), x.role == Role.PLAIN.value
    dense = _add_to_nearest(dense, replace(x, rows=jnp.where(is_plain, x.rows, x.height)))
    return _add_stochastically(dense, replace(x, rows=jnp.where(is_plain, x.height, x.rows)))


def _add_to_nearest(dense: jax.Array, x: Parts) -> jax.Array:
    if isinstance(x.summands, Sums) and x.summands.summation is None:
        x = x.with_slots(x.summands.rows, x.summands.values, merged=x.merged)
    x = unmerged(x)
    add = functools.partial(add_rows_p, merged=x.merged, onto_zeros=False, levels=x.levels)
    return x.over_batch(add)(dense, x.rows, x.value)


def _add_stochastically(dense: jax.Array, x: Parts) -> jax.Array:
    def add(table: jax.Array, rows: jax.Array, value: jax.Array) -> jax.Array:
        one = replace(x, rows=rows, value=value)
        return add_stochastically(table, summands_of(one), jnp.asarray(x.step, jnp.int32), x.levels)

    return x.over_batch(add)(dense, x.rows, x.value)
