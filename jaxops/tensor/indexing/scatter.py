"""Writing to the elements that the integer arrays of an index pick."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.positions import first_positions, index_dtype, wide_indices
from jaxops._base.rows import per_row
from jaxops._jax.shapes import Dim
from jaxops.tensor.indexing.array_index import Array, ArraySelection


def scatter(x: jax.Array, selection: ArraySelection, value: Array) -> jax.Array:
    """``value`` has the axes of the block, then one for each axis of ``x``. Each may be broadcast.

    A span that is strided or traced joins the arrays as an array of its positions. As a slice, it
    would be dropped whole if any of it lay outside ``x``.
    """
    window, block_rank = selection.basic.window, len(selection.block)
    listed = [axis for axis, span in enumerate(window) if span.start is None or span.step != 1]
    indexed = sorted([*selection.positions, *listed])
    sliced = [axis for axis in range(x.ndim) if axis not in indexed]

    # JAX too puts the axes of the index arrays where those stand if they stand together.
    before = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    own = [block_rank + axis for axis in (*sliced[:before], *listed, *sliced[before:])]
    order = [*own[:before], *range(block_rank), *own[before:]]
    unused = [block_rank + axis for axis in selection.positions]
    value = value.transpose(*order, *unused).reshape([value.shape[axis] for axis in order])

    with wide_indices(x):
        firsts = first_positions(x, selection.basic.traced_starts, window)
        items: dict[int, slice | Array] = {}
        for axis in sliced:
            items[axis] = slice(firsts[axis], firsts[axis] + window[axis].count)
        for axis, positions in selection.positions.items():
            positions = _from_front(positions, x.shape[axis], np.dtype(index_dtype(x)))
            items[axis] = positions.reshape(*positions.shape, *(1,) * len(listed))
        for i, axis in enumerate(listed):
            steps = lax.iota(index_dtype(x), window[axis].count) * window[axis].step
            items[axis] = per_row(firsts[axis] + steps, len(listed) - i)
        sharding = jax.typeof(x).sharding
        return x.at[tuple(items[axis] for axis in range(x.ndim))].set(
            value,
            mode="drop",
            wrap_negative_indices=False,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )


def _from_front(positions: Array, length: Dim, dtype: np.dtype) -> Array:
    """Positions of ``dtype``, the negative ones wrapped once. One out of range stays out of it."""
    if isinstance(positions, np.ndarray):
        limits = np.iinfo(dtype)
        if isinstance(length, int):
            positions = positions.astype(dtype)
            return np.where(positions < 0, positions + length, positions)
        positions = jnp.asarray(positions.clip(limits.min, limits.max).astype(dtype))
    if dtype == np.int32:
        positions = saturate_to_int32(positions)
    elif positions.dtype == np.uint64:
        positions = jnp.minimum(positions, length)
    positions = positions.astype(dtype)
    return jnp.where(positions < 0, positions + length, positions)
