"""Static reasoning about strided selections. No array is touched here."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.core import max_dim, min_dim
from jax.export import is_symbolic_dim


class Span(NamedTuple):
    """``count`` positions on one axis, ``step`` apart. A ``start`` of None is a traced operand."""

    start: Any
    count: Any  # type: ignore[assignment]
    step: int = 1

    @property
    def extent(self) -> Any:
        """The distance from the first position to the last, both included."""
        return (self.count - 1) * abs(self.step) + 1

    def covers(self, length: Any) -> bool:
        return self == (0, length, 1)


# A span for every axis of an array.
Window = tuple[Span, ...]


def span_of(start: Any, stop: Any, step: int, length: Any) -> Span:
    """What ``slice(start, stop, step)`` selects on an axis."""
    if not any(map(is_symbolic_dim, (start, stop, length))):
        chosen = range(*slice(start, stop, step).indices(length))
        return Span(chosen.start if chosen else 0, len(chosen), step)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamp(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        return max_dim(low, bound + length) if bound < 0 else min_dim(high, bound)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamp(start, first), clamp(stop, last)
    distance = stop - start if step > 0 else start - stop
    return Span(start, max_dim(0, distance + abs(step) - 1) // abs(step), step)


def simplified(window: Window) -> Window:
    """The same positions, without the steps that are never taken."""
    return tuple(span._replace(step=1) if span.count in (0, 1) else span for span in window)


def counts(window: Window) -> tuple[Any, ...]:
    return tuple(span.count for span in window)


def row_major(dims: Sequence[Any]) -> tuple[Any, ...]:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(dims[axis + 1 :]) for axis in range(len(dims)))


class View(NamedTuple):
    """Elements of a flat array: index ``i`` is at ``offset + sum(i * strides)``."""

    dims: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    @classmethod
    def of(cls, window: Window, strides: Sequence[Any], offset: Any = 0) -> "View":
        """The view that a static window selects from an array with these strides."""
        offset += sum(span.start * stride for span, stride in zip(window, strides))
        return cls(counts(window), tuple(s.step * n for s, n in zip(window, strides)), offset)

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
        """By NumPy's rule, which ignores axes of length one."""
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
        if len(axes) < sum(n != 1 for n in self.dims):
            return True
        reach, nested = 0, True
        for axis in reversed(axes):
            nested &= abs(self.strides[axis]) > reach
            reach += (self.dims[axis] - 1) * abs(self.strides[axis])
        if nested:
            return False
        if math.prod(self.dims) > reach + 1:
            return True
        positions = sum(np.ix_(*(np.arange(self.dims[i]) * self.strides[i] for i in axes)))
        return np.unique(positions).size < math.prod(self.dims)

    def as_window(self, size: int) -> tuple[tuple[int, ...], Window] | None:
        """A shape for the flat array, and a window of it that holds the moving axes in order.

        Every view that slicing and transposing made has one. The window ends with one more span,
        of a single position.
        """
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
