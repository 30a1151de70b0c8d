"""Assigning to a strided window in place."""

import jax

from jaxops._base.positions import Starts
from jaxops._base.slices import Window, window_shape
from jaxops._base.strided import Walk
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Route
from jaxops.kernels_gpu.strided import move, window_refusal

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(x: jax.Array, *operands: object, window: Window) -> str | None:
    return window_refusal(x, window)


def set_value(
    x: jax.Array, value: jax.Array, starts: Starts, *, window: Window, route: Route
) -> jax.Array:
    if 0 in window_shape(window):
        return x
    walk = Walk.of_window(x, starts, window, value.shape)
    return move("set_value", x.ravel(), value, walk, route).reshape(x.shape)
