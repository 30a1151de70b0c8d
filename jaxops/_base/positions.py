"""The positions that a window or a view selects, in integers wide enough for the array."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import saturate
from jaxops._base.slices import View, Window

# The start of each span of a window whose own ``start`` is None, in order.
Starts = Sequence[jax.Array]


def first_positions(x: jax.Array, starts: Starts, window: Window) -> list[Any]:
    """The start of each span. A traced one is pulled near ``x``, so that nothing overflows."""
    firsts, traced = [], iter(starts)
    for span, length in zip(window, x.shape):
        if span.start is not None:
            firsts.append(span.start)
            continue
        start = next(traced)
        start = start if index_dtype(x) == jnp.int64 else saturate(start)
        firsts.append(jnp.clip(start.astype(index_dtype(x)), -span.extent, length + span.extent))
    return firsts


def positions(view: View, dtype: Any) -> jax.Array:
    """The flat position of each element of a view, computed rather than stored."""
    total = jnp.full(view.dims, view.offset, dtype)
    for axis, stride in enumerate(view.strides):
        if view.dims[axis] != 1:
            total += lax.broadcasted_iota(dtype, view.dims, axis) * stride
    return total


def index_dtype(x: jax.Array) -> Any:
    """int64 for an array whose positions, with a window's extent added, might not fit int32."""
    return jnp.int64 if isinstance(x.size, int) and x.size >= 2**29 else jnp.int32


def wide_indices(x: jax.Array) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if index_dtype(x) == jnp.int64 else nullcontext()
