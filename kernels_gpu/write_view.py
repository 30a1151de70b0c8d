"""Writing through a strided view in place."""

from typing import Any

import jax

from jaxops._base.slices import View
from jaxops.kernels_gpu.runtime.pallas import FLOATS, INTEGERS
from jaxops.kernels_gpu.strided import move, view_axes

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(*operands: Any, **params: Any) -> None:
    return None


def write_view(holder: jax.Array, value: jax.Array, *, view: View, interpret: bool) -> jax.Array:
    if 0 in view.dims:
        return holder
    return move(
        "write_view", holder, value, view_axes(view, value.shape), view.offset, None, interpret
    )
