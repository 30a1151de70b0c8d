"""Reading NumPy indices and Paddle's slice attributes into one description."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxops._base.checks import MAX_HEIGHT, check_integer
from jaxops._base.compat import DynamicSlice
from jaxops._base.dtypes import saturate
from jaxops._base.slices import Span, Window, span_of
from jaxops._frontend.arguments import as_int, as_ints


class Selection(NamedTuple):
    """A window of an array, and the shape that it appears to have.

    Attributes:
        starts: The traced start of each span that has one.
        target: For each axis of that shape, its length and the array's axis, or None if it is new.
    """

    window: Window
    starts: tuple[jax.Array, ...]
    target: tuple[tuple[Any, int | None], ...]


def is_basic(index: Any) -> bool:
    """Whether an index has no array or mask in it."""
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, bool | np.bool_ | list | tuple | range):
            return False
        if hasattr(item, "ndim") and (item.ndim > 0 or item.dtype == bool):
            return False
    return True


def from_index(op: str, index: Any, shape: Sequence[Any]) -> Selection:
    """The selection of a basic NumPy index, in which integers and ``jax.ds`` may be traced."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError(f"{op}: the index may have one ellipsis, got {len(ellipses)}")
    if given > len(shape):
        raise IndexError(f"{op}: the index has {given} entries, but the array {len(shape)} axes")
    where = ellipses[0] if ellipses else len(items)
    items[where : where + 1] = [slice(None)] * (len(shape) - given)

    window: list[Span] = []
    starts, target = [], []
    for item in items:
        if item is None:
            target.append((1, None))
            continue
        axis = len(window)
        span = _span(op, item, axis, shape[axis])
        if isinstance(span.start, jax.Array):
            starts.append(span.start)
            span = span._replace(start=None)
        window.append(span)
        if isinstance(item, slice | DynamicSlice):
            target.append((span.count, axis))  # type: ignore[arg-type]
    return Selection(tuple(window), tuple(starts), tuple(target))


def _span(op: str, item: Any, axis: int, length: Any) -> Span:
    if isinstance(item, slice):
        name = "a slice bound (for a traced start, use jax.ds)"
        start, stop = (x if x is None else as_int(op, name, x) for x in (item.start, item.stop))
        return span_of(start, stop, _step(op, 1 if item.step is None else item.step), length)
    if isinstance(item, DynamicSlice):
        count = as_int(op, "the size of jax.ds", item.size)
        if count < 0:
            raise ValueError(f"{op}: the size of jax.ds must not be negative, got {count}")
        span = Span(item.start, count, _step(op, item.stride))
        if isinstance(item.start, jax.Array):
            return span._replace(start=_traced_start(op, item.start))
        start = as_int(op, "the start of jax.ds", item.start)
        for position in (start, start + (count - 1) * span.step) if count else ():
            _check_position(op, position, 0, axis, length)
        return span._replace(start=start)
    if isinstance(item, jax.Array):
        return Span(_wrapped(_traced_start(op, item), length), 1)
    position = as_int(op, "an index", item)
    _check_position(op, position, -length, axis, length)
    return Span(position + length if position < 0 else position, 1)


def _wrapped(index: jax.Array, length: Any) -> jax.Array:
    if is_symbolic_dim(length) or length <= MAX_HEIGHT:
        return jnp.where(index < 0, index + length, index)
    with jax.enable_x64(True):
        return jnp.where(index < 0, index.astype(jnp.int64) + length, index)


def _traced_start(op: str, start: jax.Array) -> jax.Array:
    check_integer(op, "a traced index", start)
    if start.ndim:
        raise ValueError(f"{op}: the start of jax.ds must be a scalar, got shape {start.shape}")
    return start if start.dtype == jnp.int64 else saturate(start)


def _check_position(op: str, position: int, lowest: Any, axis: int, length: Any) -> None:
    if not is_symbolic_dim(length) and not lowest <= position < length:
        raise IndexError(
            f"{op}: index {position} is out of range for axis {axis} of length {length}"
        )


def _step(op: str, step: Any) -> int:
    step = as_int(op, "a step", step)
    if step == 0:
        raise ValueError(f"{op}: a step must not be 0")
    return step


def from_attributes(
    op: str,
    shape: Sequence[Any],
    starts: Any,
    ends: Any,
    steps: Any,
    axes: Any,
    decrease_axes: Any,
    none_axes: Any,
) -> Selection:
    """The selection that Paddle's attributes describe."""
    rank = len(shape)
    starts = as_ints(op, "starts (for a traced start, use setitem with jax.ds)", starts)
    ends = as_ints(op, "ends", ends)
    steps = (1,) * len(starts) if steps is None else as_ints(op, "steps", steps)
    axes = range(len(starts)) if axes is None else as_ints(op, "axes", axes)
    if not len(starts) == len(ends) == len(steps) == len(axes):
        raise ValueError(
            f"{op}: starts, ends, steps and axes must have equal lengths, "
            f"got {len(starts)}, {len(ends)}, {len(steps)} and {len(axes)}"
        )
    window = [Span(0, length) for length in shape]
    for axis, start, end, step in zip(distinct_axes(op, "axes", axes, rank), starts, ends, steps):
        window[axis] = span_of(start, end, _step(op, step), shape[axis])

    decreased = distinct_axes(op, "decrease_axes", decrease_axes, rank)
    for axis in decreased:
        if window[axis].count != 1:
            error = IndexError if window[axis].count == 0 else ValueError
            raise error(
                f"{op}: axis {axis} is in decrease_axes, so its slice must select one of its "
                f"{shape[axis]} elements, got {window[axis].count}"
            )
    new = [min(max(axis, 0), rank) for axis in as_ints(op, "none_axes", none_axes)]
    target: list[tuple[Any, int | None]] = []
    for axis in range(rank + 1):
        target += [(1, None)] * new.count(axis)
        if axis < rank and axis not in decreased:
            target.append((window[axis].count, axis))
    return Selection(tuple(window), (), tuple(target))


def distinct_axes(op: str, name: str, axes: Any, rank: int) -> list[int]:
    """Axes counted from the front."""
    axes = as_ints(op, name, axes)
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"{op}: {name} has axis {axis}, out of range for rank {rank}")
    found = [axis % rank for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"{op}: {name} must not repeat an axis, got {list(axes)}")
    return found
