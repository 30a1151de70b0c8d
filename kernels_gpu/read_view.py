"""Reading a strided view."""

import math
from typing import Any

import jax

from jaxops._base.slices import View
from jaxops.kernels_gpu.runtime.pallas import FLOATS, INTEGERS
from jaxops.kernels_gpu.strided import move, view_axes

DTYPES = FLOATS | INTEGERS | {"bool"}


def refusal(*operands: Any, **params: Any) -> None:
    return None


def read_view(holder: jax.Array, *, view: View, interpret: bool) -> jax.Array:
    if view.is_contiguous:  # a slice, which XLA often does not copy at all
        return holder[view.offset : view.offset + math.prod(view.dims)].reshape(view.dims)
    flat = move("read_view", holder, None, view_axes(view, view.dims), view.offset, None, interpret)
    return flat.reshape(view.dims)
