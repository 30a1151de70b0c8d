"""Reading a strided view."""

import math

import jax

from jaxops._base.slices import View
from jaxops._base.strided import Walk
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Route
from jaxops.kernels_gpu.strided import move

DTYPES = FLOATS | INTEGERS | {"bool"}


def read_view(holder: jax.Array, *, view: View, route: Route) -> jax.Array:
    if view.is_contiguous:  # a slice, which XLA often does not copy at all
        return holder[view.offset : view.offset + math.prod(view.dims)].reshape(view.dims)
    flat = move("read_view", holder, None, Walk.of_view(view, view.dims), route)
    return flat.reshape(view.dims)
