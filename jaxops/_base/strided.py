"""A window or a view as a walk through a flat array, which is how kernels see both."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._base.positions import Starts, first_positions, wide_indices
from jaxops._base.slices import View, Window, row_major


class TracedStart(NamedTuple):
    """An axis of a window whose start is traced, so that its positions may leave the array.

    Attributes:
        number: Which of the walk's ``starts`` is its own.
        step: The distance between its positions, on the array's axis. It is positive.
        length: The length of that axis.
        pitch: The stride of that axis in the flat array.
    """

    number: int
    step: int
    length: int
    pitch: int


class Axis(NamedTuple):
    """One axis of a walk.

    Attributes:
        size: How many positions it has.
        stride: The distance between them in the flat array.
        value_stride: The same in the value, which is zero where that is broadcast.
        traced: Its start, if that is traced.
    """

    size: int
    stride: int
    value_stride: int
    traced: TracedStart | None = None


class Walk(NamedTuple):
    """The elements of a selection, each paired with an element of a value.

    Attributes:
        axes: At least one, outermost first. Neighbours that step as one are joined, so that the
            innermost is as long as it can be.
        offset: The first position in the flat array, if every traced start were zero.
        starts: The vector of the traced starts, or None if there are none.
    """

    axes: tuple[Axis, ...]
    offset: int
    starts: jax.Array | None = None

    @classmethod
    def of_view(cls, view: View, value_shape: Sequence[int]) -> "Walk":
        return cls(_joined(_axes(view, value_shape)), view.offset)

    @classmethod
    def of_window(
        cls, x: jax.Array, starts: Starts, window: Window, value_shape: Sequence[int]
    ) -> "Walk":
        pitches = row_major(x.shape)
        view = View.of(tuple(span._replace(start=span.start or 0) for span in window), pitches)
        traced = [axis for axis, span in enumerate(window) if span.start is None]
        if not traced:
            return cls.of_view(view, value_shape)
        axes = _axes(view, value_shape)
        for number, i in enumerate(traced):
            start = TracedStart(number, window[i].step, x.shape[i], pitches[i])
            axes[i] = axes[i]._replace(traced=start)
        with wide_indices(x):
            firsts = first_positions(x, starts, window)
            vector = jnp.stack([firsts[i] for i in traced])
        return cls(_joined(axes), view.offset, vector)


def _axes(view: View, value_shape: Sequence[int]) -> list[Axis]:
    value_strides = [0 if n == 1 else s for n, s in zip(value_shape, row_major(value_shape))]
    return [Axis(*fields) for fields in zip(view.dims, view.strides, value_strides)]


def _joined(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    joined: list[Axis] = []
    for axis in axes:
        if axis.size == 1 and not axis.traced:
            continue
        continued = Axis(0, axis.size * axis.stride, axis.size * axis.value_stride)
        if joined and not axis.traced and joined[-1]._replace(size=0) == continued:
            axis = axis._replace(size=joined.pop().size * axis.size)
        joined.append(axis)
    return tuple(joined) or (Axis(1, 1, 1),)
