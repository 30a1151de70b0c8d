"""Static reasoning about strided selections. No array is touched here.

A `Window` selects from an array axis by axis, as slices do. A `View` selects from a flat array by
strides and an offset, as a NumPy array does from its buffer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.core import max_dim, min_dim
from jax.export import is_symbolic_dim

from jaxops._jax.shapes import Dim, Shape


class Span(NamedTuple):
    """``count`` positions on one axis, ``step`` apart.

    A ``start`` of None is a traced operand, and the step is then positive.
    """

    start: Any
    count: Dim  # type: ignore[assignment]
    step: int = 1

    @property
    def extent(self) -> Dim:
        """The distance from the first position to the last, both included."""
        return (self.count - 1) * abs(self.step) + 1

    def covers(self, length: Dim) -> bool:
        """Whether this is the whole of an axis of that length, in order."""
        return self == (0, length, 1)


# A span for every axis of an array.
Window = tuple[Span, ...]


def span_of(start: Dim | None, stop: Dim | None, step: int, length: Dim) -> Span:
    """What ``slice(start, stop, step)`` selects on an axis."""
    if not any(is_symbolic_dim(n) for n in (start, stop, length) if n is not None):
        chosen = range(*slice(start, stop, step).indices(length))
        return Span(chosen.start if chosen else 0, len(chosen), step)
    # What `slice.indices` does, in arithmetic that symbolic dimensions support.
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamp(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        return max_dim(low, bound + length) if bound < 0 else min_dim(high, bound)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamp(start, first), clamp(stop, last)
    distance = stop - start if step > 0 else start - stop
    return Span(start, max_dim(0, distance + abs(step) - 1) // abs(step), step)


def without_unused_steps(window: Window) -> Window:
    """The same positions, with step 1 on each span that is too short to take a step."""
    return tuple(span._replace(step=1) if span.count in (0, 1) else span for span in window)


def window_shape(window: Window) -> Shape:
    """The shape of what a window selects."""
    return tuple(span.count for span in window)


def row_major(dims: Sequence[Dim]) -> tuple[Dim, ...]:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(dims[axis + 1 :]) for axis in range(len(dims)))


class View(NamedTuple):
    """Elements of a flat array: index ``i`` is at ``offset + sum(i * strides)``."""

    dims: Shape
    strides: tuple[Dim, ...]
    offset: Dim

    @classmethod
    def of(cls, window: Window, strides: Sequence[Dim], offset: Dim = 0) -> "View":
        """The view that a static window selects from an array with these strides."""
        offset += sum(span.start * stride for span, stride in zip(window, strides))
        return cls(window_shape(window), tuple(s.step * n for s, n in zip(window, strides)), offset)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest position of a view that is not empty."""
        reaches = [(n - 1) * stride for n, stride in zip(self.dims, self.strides)]
        return (
            self.offset + sum(min_dim(0, reach) for reach in reaches),
            self.offset + sum(max_dim(0, reach) for reach in reaches),
        )

    @property
    def is_contiguous(self) -> bool:
        """Whether the strides are row-major, ignoring axes of length one as NumPy does."""
        triples = zip(self.dims, self.strides, row_major(self.dims))
        return 0 in self.dims or all(n == 1 or stride == plain for n, stride, plain in triples)

    def moving_axes(self) -> list[int]:
        """The axes that step through the array, those with the longest stride first."""
        axes = [i for i, n in enumerate(self.dims) if n != 1 and self.strides[i] != 0]
        return sorted(axes, key=lambda i: -abs(self.strides[i]))

    def overlaps(self) -> bool:
        """Whether two indices share an element."""
        if self.is_contiguous:
            return False
        axes = self.moving_axes()
        if len(axes) < sum(n != 1 for n in self.dims):  # some axis repeats with stride 0
            return True
        # There is no overlap if each stride clears all that the shorter ones reach together.
        reach, nested = 0, True
        for axis in reversed(axes):
            nested &= abs(self.strides[axis]) > reach
            reach += (self.dims[axis] - 1) * abs(self.strides[axis])
        if nested:
            return False
        if math.prod(self.dims) > reach + 1:  # more elements than places for them
            return True
        # The axes interleave, and only listing the positions can tell.
        positions = sum(np.ix_(*(np.arange(self.dims[i]) * self.strides[i] for i in axes)))
        return np.unique(positions).size < math.prod(self.dims)

    def as_window(self, size: int) -> tuple[tuple[int, ...], Window] | None:
        """This view as a reshape and a slice of a flat array of ``size``, which needs no gather.

        Returns:
            The shape, and a window with a span for each of `moving_axes` and a last span of one
            position. None if there is no such form; every view made by slicing and transposing
            has one.
        """
        # Each axis splits what is left, `block` elements, into rows of `pitch` that it steps over.
        shape, window, block, offset = [], [], size, self.offset
        for axis in self.moving_axes():
            pitch = math.gcd(block, self.strides[axis])
            start, offset = divmod(offset, pitch)
            span = Span(start, self.dims[axis], self.strides[axis] // pitch)
            if not 0 <= start + (span.count - 1) * span.step < block // pitch:
                return None
            shape.append(block // pitch)
            window.append(span)
            block = pitch
        return (*shape, block), (*window, Span(offset, 1))
