"""Reading a strided view of a flat array."""

import math

import jax
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxops._base.positions import index_dtype, positions, wide_indices
from jaxops._base.rows import take
from jaxops._base.slices import Span, View, window_shape
from jaxops._base.target import Target
from jaxops.lowering.get_slice import get_slice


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
    if target.plain_cpu and not target.exporting and axes != sorted(axes):
        # Fused with the reshape, a transposition takes XLA:CPU three times as long.
        base = with_layout_constraint(base, Layout(tuple(range(base.ndim))))
    block = get_slice(base, (), window=window, target=target)
    block = block.reshape(window_shape(window)[: len(axes)]).transpose(np.argsort(axes).tolist())
    return lax.broadcast_in_dim(block, view.dims, sorted(axes))
