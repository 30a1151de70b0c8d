"""Reading a strided window."""

import jax

from jaxops._base.positions import Starts
from jaxops._base.slices import Window, window_shape
from jaxops._base.strided import Walk
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Route
from jaxops.kernels_gpu.strided import move, window_refusal

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(x: jax.Array, *operands: object, window: Window) -> str | None:
    return window_refusal(x, window)


def get_slice(x: jax.Array, starts: Starts, *, window: Window, route: Route) -> jax.Array:
    walk = Walk.of_window(x, starts, window, window_shape(window))
    return move("get_slice", x.ravel(), None, walk, route).reshape(window_shape(window))
