"""Writing through a strided view in place."""

import jax

from jaxops._base.slices import View
from jaxops._base.strided import Walk
from jaxops._base.target import Target
from jaxops.lowering.native.strided import write


def write_view(holder: jax.Array, value: jax.Array, *, view: View, target: Target) -> jax.Array:
    if 0 in view.dims:
        return holder
    return write(holder, value, Walk.of_view(view, value.shape), target)
