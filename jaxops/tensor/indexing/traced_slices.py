"""Slices whose start, end or step is traced, so that the number of their positions is too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.positions import index_dtype, wide_indices
from jaxops._base.rows import per_row
from jaxops._base.slices import Span, Window
from jaxops._jax.shapes import Dim


class TracedSlice(NamedTuple):
    """``slice(start, end, step)`` on one axis. A traced step of 0 selects nothing."""

    axis: int
    start: int | jax.Array
    end: int | jax.Array
    step: int | jax.Array


class MaskedWrite(NamedTuple):
    """A write to a window of static shape, which takes effect only where ``mask`` is true.

    Attributes:
        window: The positions that may be written.
        traced_starts: The start of each span whose own ``start`` is None, in order.
        value: It has the window's rank, and broadcasts to its shape.
        mask: The same.
    """

    window: Window
    traced_starts: tuple[jax.Array, ...]
    value: jax.Array
    mask: jax.Array


def as_masked_write(
    x: jax.Array,
    window: Window,
    slices: tuple[TracedSlice, ...],
    value: jax.Array,
    single: set[int],
) -> MaskedWrite:
    """The write of ``value`` to a static ``window`` that ``slices`` narrow, in order of axis.

    On such an axis, a value of length one fills the slice, unless the axis is among those that
    select a ``single`` element. Any other is written in order, until it or the slice runs out.
    """
    spans, starts, mask = list(window), [], jnp.ones((1,) * x.ndim, bool)
    with wide_indices(x):
        for traced in slices:
            axis, length, size = traced.axis, x.shape[traced.axis], value.shape[traced.axis]
            first, count, step = _resolve(traced, length, jnp.dtype(index_dtype(x)))
            fills = size == 1 and axis not in single
            static_step = traced.step if isinstance(traced.step, int) else None
            if not fills and static_step and _spans_less(size, static_step, length):
                # The value bounds the selection, so the rest of the axis need not be visited.
                chosen = lax.iota(count.dtype, size) < count
                if static_step < 0:  # a span with a traced start must run forwards
                    first += (size - 1) * step
                    chosen, value = chosen[::-1], lax.rev(value, [axis])
                spans[axis] = Span(None, size, abs(static_step) if size > 1 else 1)
                starts.append(first)
            else:
                number, rest = jnp.divmod(lax.iota(count.dtype, length) - first, step)
                count = count if fills else jnp.minimum(count, size)
                chosen = (rest == 0) & (number >= 0) & (number < count)
                value = value if size == 1 else jnp.take(value, number, axis, mode="clip")
            mask &= lax.expand_dims(per_row(chosen, x.ndim - axis), range(axis))
    return MaskedWrite(tuple(spans), tuple(starts), value, mask)


def _spans_less(count: Dim, step: int, length: Dim) -> bool:
    """Whether ``count`` positions, ``step`` apart, are known to fit an axis of that length."""
    return isinstance(count, int) and isinstance(length, int) and (count - 1) * abs(step) < length


def _resolve(
    traced: TracedSlice, length: Dim, dtype: jnp.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The first position, the number of positions and a step that is not 0: `slice.indices`."""
    start, end, step = (_near_axis(n, length, dtype) for n in traced[1:])
    lowest = -(step < 0).astype(dtype)
    start, end = (
        jnp.clip(jnp.where(bound < 0, bound + length, bound), lowest, lowest + length)
        for bound in (start, end)
    )
    distance = jnp.maximum((end - start) * jnp.sign(step), 0)
    step = jnp.where(step == 0, 1, step)
    return start, (distance + abs(step) - 1) // abs(step), step


def _near_axis(number: int | jax.Array, length: Dim, dtype: jnp.dtype) -> jax.Array:
    """A bound or step that selects the same, and is small enough for sums not to overflow."""
    if isinstance(number, int):
        largest = int(jnp.iinfo(dtype).max)
        number = jnp.asarray(max(-largest, min(number, largest)), dtype)
    elif number.dtype.itemsize < dtype.itemsize:
        number = number.astype(dtype)
    return jnp.clip(jnp.asarray(number), -length - 1, length + 1).astype(dtype)
