"""The positions that a window or a view selects, in integers wide enough for the array."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.slices import View, Window
from jaxops._jax.shapes import Dim

# The start of each span of a window whose own ``start`` is None, in order.
Starts = Sequence[jax.Array]


def first_positions(x: jax.Array, starts: Starts, window: Window) -> list[Dim | jax.Array]:
    """The start of each span.

    A traced start far outside ``x`` is clipped to one whose span lies just outside. That selects
    nothing either, and adding the span's steps to it cannot overflow.
    """
    firsts, traced = [], iter(starts)
    for span, length in zip(window, x.shape):
        if span.start is not None:
            firsts.append(span.start)
            continue
        start = next(traced)
        start = start if index_dtype(x) == jnp.int64 else saturate_to_int32(start)
        firsts.append(jnp.clip(start.astype(index_dtype(x)), -span.extent, length + span.extent))
    return firsts


def positions(view: View, dtype: DTypeLike) -> jax.Array:
    """The flat position of each element of a view, computed rather than stored."""
    total = jnp.full(view.dims, view.offset, dtype)
    for axis, stride in enumerate(view.strides):
        if view.dims[axis] != 1:
            total += lax.broadcasted_iota(dtype, view.dims, axis) * stride
    return total


def index_dtype(x: jax.Array) -> DTypeLike:
    """int64 for an array whose positions, with a window's extent added, might not fit int32."""
    return jnp.int64 if isinstance(x.size, int) and x.size >= 2**29 else jnp.int32


def wide_indices(x: jax.Array) -> AbstractContextManager[object]:
    """A context in which `index_dtype` exists: JAX has no int64 unless x64 is on."""
    return jax.enable_x64(True) if index_dtype(x) == jnp.int64 else nullcontext()
