"""Reading a strided window."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import from_bits, to_bits
from jaxops._base.positions import Starts, first_positions, index_dtype, wide_indices
from jaxops._base.slices import Span, Window, window_shape
from jaxops._base.target import Target


def get_slice(x: jax.Array, starts: Starts, *, window: Window, target: Target) -> jax.Array:
    """The elements of the window, with zeros for positions outside ``x``."""
    if 0 in window_shape(window) or 0 in x.shape:
        return jnp.zeros(window_shape(window), x.dtype)
    with wide_indices(x):
        firsts = first_positions(x, starts, window)
        static = [Span(0, n) if span.start is None else span for span, n in zip(window, x.shape)]
        low = [s.start - (s.extent - 1) * (s.step < 0) for s in static]
        high = [first + span.extent for first, span in zip(low, static)]
        bits = lax.slice(to_bits(x), low, high, [abs(span.step) for span in static])
        bits = lax.rev(bits, [axis for axis, span in enumerate(static) if span.step < 0])
        for axis, (span, first) in enumerate(zip(window, firsts)):
            if span.start is None:
                where = first + span.step * lax.iota(index_dtype(x), span.count)
                index = (*[slice(None)] * axis, where)
                # mode="fill" would narrow int64 positions, as it is expanded outside this context.
                bits = bits.at[index].get(mode="clip", wrap_negative_indices=False)
                inside = (where >= 0) & (where < x.shape[axis])
                others = [i for i in range(x.ndim) if i != axis]
                bits = jnp.where(lax.expand_dims(inside, others), bits, jnp.zeros((), bits.dtype))
        return from_bits(bits, x.dtype)
