"""Assigning to a strided window in place."""

import jax

from jaxops._base.positions import Starts, wide_indices
from jaxops._base.slices import Window, window_shape
from jaxops._base.strided import Walk
from jaxops._base.target import Target
from jaxops.lowering.native.strided import write


def set_value(
    x: jax.Array, value: jax.Array, starts: Starts, *, window: Window, target: Target
) -> jax.Array:
    if 0 in window_shape(window):
        return x
    with wide_indices(x):
        return write(x, value, Walk.of_window(x, starts, window, value.shape), target)
