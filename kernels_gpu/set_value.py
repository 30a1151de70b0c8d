"""Assigning to a strided window in place."""

from typing import Any

import jax

from jaxops._base.positions import Starts
from jaxops._base.slices import Window, counts
from jaxops.kernels_gpu.runtime.pallas import FLOATS, INTEGERS
from jaxops.kernels_gpu.strided import move, window_axes

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(*operands: Any, **params: Any) -> None:
    return None


def set_value(
    x: jax.Array, value: jax.Array, starts: Starts, *, window: Window, interpret: bool
) -> jax.Array:
    if 0 in counts(window):
        return x
    selection = window_axes(x, starts, window, value.shape)
    return move("set_value", x.ravel(), value, *selection, interpret).reshape(x.shape)
