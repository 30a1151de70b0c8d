"""Reading a strided window."""

from typing import Any

import jax

from jaxops._base.positions import Starts
from jaxops._base.slices import Window, counts
from jaxops.kernels_gpu.runtime.pallas import FLOATS, INTEGERS
from jaxops.kernels_gpu.strided import move, window_axes

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(*operands: Any, **params: Any) -> None:
    return None


def get_slice(x: jax.Array, starts: Starts, *, window: Window, interpret: bool) -> jax.Array:
    selection = window_axes(x, starts, window, counts(window))
    return move("get_slice", x.ravel(), None, *selection, interpret).reshape(counts(window))
