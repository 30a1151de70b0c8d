"""Reading and writing a strided view of a flat array."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxops._slices import Span, View, counts
from jaxops.lowering.rows import put, take
from jaxops.lowering.set_value import get_slice, index_dtype, positions, set_value, wide_indices
from jaxops.lowering.target import Target


def read_view(holder: jax.Array, *, view: View, target: Target) -> jax.Array:
    if view.is_contiguous:
        span = Span(view.offset, math.prod(view.dims))
        return get_slice(holder, (), window=(span,), target=target).reshape(view.dims)
    found = None if target.symbolic else view.as_window(holder.size)
    if found is None:
        with wide_indices(holder):
            return take(holder, positions(view, index_dtype(holder)))
    shape, window = found
    axes = view.moving_axes()
    if shape[-1] == 1:  # A last axis of length one doubles the time of a transposition on a CPU.
        shape, window = shape[:-1], window[:-1]
    base = holder.reshape(shape)
    if target.tuned_cpu and not target.exporting and axes != sorted(axes):
        # Fused with the reshape, a transposition takes XLA:CPU three times as long.
        base = with_layout_constraint(base, Layout(tuple(range(base.ndim))))
    block = get_slice(base, (), window=window, target=target)
    block = block.reshape(counts(window)[: len(axes)]).transpose(np.argsort(axes).tolist())
    return lax.broadcast_in_dim(block, view.dims, sorted(axes))


def write_view(holder: jax.Array, value: jax.Array, *, view: View, target: Target) -> jax.Array:
    """``value`` has the view's rank, and may have length one on any axis. No elements overlap."""
    if 0 in view.dims:
        return holder
    if view.is_contiguous:
        flat = jnp.broadcast_to(value, view.dims).ravel()
        return set_value(holder, flat, (), window=(Span(view.offset, flat.size),), target=target)
    found = None if target.symbolic else view.as_window(holder.size)
    if found is None:
        with wide_indices(holder):
            where = positions(view, index_dtype(holder)).ravel()
            return put(holder, where, jnp.broadcast_to(value, view.dims).ravel(), target)
    shape, window = found
    axes = view.moving_axes()
    rest = [axis for axis in range(value.ndim) if axis not in axes]
    block = value.transpose(*axes, *rest).reshape(*(value.shape[axis] for axis in axes), 1)
    return set_value(holder.reshape(shape), block, (), window=window, target=target).ravel()
