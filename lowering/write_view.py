"""Writing through a strided view of a flat array."""

import jax
import jax.numpy as jnp

from jaxops._base.positions import index_dtype, positions, wide_indices
from jaxops._base.slices import Span, View
from jaxops._base.target import Target
from jaxops.lowering.narrow_floats import put
from jaxops.lowering.set_value import set_value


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
