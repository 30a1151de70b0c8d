"""Writing through a strided view in place."""

import jax

from jaxops._base.slices import View
from jaxops._base.strided import Walk
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Route
from jaxops.kernels_gpu.strided import move

DTYPES = FLOATS | INTEGERS | {"bool"}


def write_view(holder: jax.Array, value: jax.Array, *, view: View, route: Route) -> jax.Array:
    if 0 in view.dims:
        return holder
    return move("write_view", holder, value, Walk.of_view(view, value.shape), route)
