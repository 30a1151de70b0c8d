"""Reading NumPy's indices and Paddle's slice attributes into one description, a `Selection`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxops._base.checks import MAX_HEIGHT, check_integer
from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.slices import Span, Window, span_of
from jaxops._frontend.arguments import (
    as_array,
    as_axes,
    as_entries,
    as_int,
    as_ints,
    on_host_if_known,
    unwrapped,
)
from jaxops._frontend.input_types import DynamicSliceLike, Index, SliceBounds, StaticInts
from jaxops._frontend.paddle_tensors import to_numpy
from jaxops._jax.shapes import Dim, Shape
from jaxops._jax.versions import DynamicSlice
from jaxops.tensor.indexing.traced_slices import TracedSlice


class Selection(NamedTuple):
    """The elements of an array that an index picks, and the axes that ``x[index]`` would have.

    For ``x`` of shape ``(4, 6)``, ``x[2, None, ::2]`` has the window ``(Span(2, 1), Span(0, 3,
    2))``, the source axes ``(None, 1)`` and the shape ``(1, 3)``.

    Attributes:
        window: The positions picked on each axis of the array.
        traced_starts: The start of each span whose own ``start`` is None, in order.
        source_axes: For each axis of ``x[index]``, the array's axis, or None if the index adds it.
        traced_slices: Slices with a traced bound or step, in order of axis. The window has the
            whole of those axes.
    """

    window: Window
    traced_starts: tuple[jax.Array, ...]
    source_axes: tuple[int | None, ...]
    traced_slices: tuple[TracedSlice, ...] = ()

    @property
    def shape(self) -> Shape:
        """The shape of ``x[index]``."""
        return tuple(1 if axis is None else self.window[axis].count for axis in self.source_axes)


def index_items(index: Index) -> tuple[Any, ...]:
    """What stands between the commas of an index, with JAX or NumPy arrays for other tensors."""
    return tuple(map(_as_item, index if isinstance(index, tuple) else (index,)))


def _as_item(item: object) -> object:
    if type(item) in (int, slice):
        return item
    item = unwrapped(item)
    is_foreign = hasattr(item, "__array__") and not isinstance(item, jax.Array | np.generic)
    return to_numpy(item) if is_foreign else item


def is_array_item(item: Any) -> bool:
    """Whether one of `index_items` is an array or a mask."""
    if isinstance(item, bool | list | tuple | range):
        return True
    return hasattr(item, "ndim") and (item.ndim > 0 or item.dtype == bool)


def is_basic_index(index: Index) -> bool:
    """Whether an index has no array or mask in it."""
    return not any(map(is_array_item, index_items(index)))


def parse_index(op: str, index: Index, shape: Shape) -> Selection:
    """The selection of a basic NumPy index, in which integers and ``jax.ds`` may be traced."""
    window: list[Span] = []
    traced_starts: list[jax.Array] = []
    source_axes: list[int | None] = []
    for item in _expand_ellipsis(op, index_items(index), len(shape)):
        if item is None:
            source_axes.append(None)
            continue
        axis = len(window)
        if isinstance(item, slice):
            span = _slice_span(op, item, shape[axis])
            source_axes.append(axis)
        elif isinstance(item, DynamicSlice):
            span = _dynamic_slice_span(op, item, axis, shape[axis])
            source_axes.append(axis)
        else:
            span = _integer_span(op, item, axis, shape[axis])
        # A window is a static parameter of the primitive, so a traced start travels beside it.
        if isinstance(span.start, jax.Array):
            traced_starts.append(span.start)
            span = span._replace(start=None)
        window.append(span)
    return Selection(tuple(window), tuple(traced_starts), tuple(source_axes))


def parse_slice_attributes(
    op: str,
    shape: Shape,
    starts: SliceBounds,
    ends: SliceBounds,
    steps: SliceBounds | None,
    axes: StaticInts | None,
    decrease_axes: StaticInts,
    none_axes: StaticInts,
) -> Selection:
    """The selection that Paddle's attributes describe. `jaxops.set_value` explains each."""
    rank = len(shape)
    starts, ends = _as_bounds(op, "starts", starts), _as_bounds(op, "ends", ends)
    steps = (1,) * len(starts) if steps is None else _as_bounds(op, "steps", steps)
    axes = range(len(starts)) if axes is None else as_ints(op, "axes", axes)
    if not len(starts) == len(ends) == len(steps) == len(axes):
        raise ValueError(
            f"{op}: starts, ends, steps and axes must have equal lengths, "
            f"got {len(starts)}, {len(ends)}, {len(steps)} and {len(axes)}"
        )
    window = [Span(0, length) for length in shape]
    traced: dict[int, TracedSlice] = {}
    for axis, start, end, step in zip(as_axes(op, "axes", axes, rank), starts, ends, steps):
        step = step if isinstance(step, jax.Array) else _as_step(op, step)
        if isinstance(step, jax.Array) or any(isinstance(n, jax.Array) for n in (start, end)):
            traced[axis] = TracedSlice(axis, start, end, step)
        else:
            window[axis] = span_of(start, end, step, shape[axis])

    dropped = as_axes(op, "decrease_axes", decrease_axes, rank)
    for axis in dropped:
        if window[axis].count != 1 and axis not in traced:
            error = IndexError if window[axis].count == 0 else ValueError
            raise error(
                f"{op}: axis {axis} is in decrease_axes, so its slice must select one of its "
                f"{shape[axis]} elements, got {window[axis].count}"
            )
    added_before = [min(max(axis, 0), rank) for axis in as_ints(op, "none_axes", none_axes)]
    source_axes: list[int | None] = []
    for axis in range(rank + 1):
        source_axes += [None] * added_before.count(axis)
        if axis < rank and axis not in dropped:
            source_axes.append(axis)
    slices = tuple(traced[axis] for axis in sorted(traced))
    return Selection(tuple(window), (), tuple(source_axes), slices)


def _as_bounds(op: str, name: str, bounds: SliceBounds) -> tuple[Dim, ...]:
    """Integers, each static or a traced scalar."""
    return tuple(_as_bound(op, f"each of {name}", x) for x in as_entries(op, name, bounds))


def _as_bound(op: str, name: str, bound: object) -> Dim:
    item: Any = on_host_if_known(unwrapped(bound))
    if getattr(item, "shape", None) == (1,):  # as Paddle's scalars often are
        item = item[0]
    is_traced = isinstance(item, jax.core.Tracer)
    return _as_traced_position(op, name, item) if is_traced else as_int(op, name, item)


def _expand_ellipsis(op: str, items: Sequence[object], rank: int) -> list[object]:
    """The items with a whole slice for each axis that the index leaves out."""
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    indexed = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError(f"{op}: the index may have one ellipsis, got {len(ellipses)}")
    if indexed > rank:
        raise IndexError(f"{op}: the index has {indexed} entries, but the array {rank} axes")
    gap = ellipses[0] if ellipses else len(items)
    return [*items[:gap], *[slice(None)] * (rank - indexed), *items[gap + 1 :]]


def _slice_span(op: str, item: slice, length: Dim) -> Span:
    name = "a slice bound (for a traced start, use jax.ds)"
    start, stop = (x if x is None else as_int(op, name, x) for x in (item.start, item.stop))
    return span_of(start, stop, _as_step(op, 1 if item.step is None else item.step), length)


def _dynamic_slice_span(op: str, item: DynamicSliceLike, axis: int, length: Dim) -> Span:
    count = as_int(op, "the size of jax.ds", item.size)
    if count < 0:
        raise ValueError(f"{op}: the size of jax.ds must not be negative, got {count}")
    step = _as_step(op, item.stride)
    name, start = "the start of jax.ds", unwrapped(item.start)
    if isinstance(start, jax.Array):
        return Span(_as_traced_position(op, name, start), count, step)
    start = as_int(op, name, start)
    if count:
        for position in (start, start + (count - 1) * step):
            check_position(op, position, axis, length, lowest=0)
    return Span(start, count, step)


def _integer_span(op: str, item: object, axis: int, length: Dim) -> Span:
    if isinstance(item, jax.Array):
        return Span(_wrap_negative(_as_traced_position(op, "a traced index", item), length), 1)
    position = as_int(op, "an index", item)
    check_position(op, position, axis, length, lowest=-length)
    return Span(position + length if position < 0 else position, 1)


def _wrap_negative(position: jax.Array, length: Dim) -> jax.Array:
    """A negative position counted from the end of the axis, in int64 if the axis is that long."""
    if is_symbolic_dim(length) or length <= MAX_HEIGHT:
        return jnp.where(position < 0, position + length, position)
    with jax.enable_x64(True):
        return jnp.where(position < 0, position.astype(jnp.int64) + length, position)


def _as_traced_position(op: str, name: str, position: jax.Array) -> jax.Array:
    """An int32 or int64 scalar. A narrower one would overflow when a length is added to it."""
    position = as_array(op, name, position)
    check_integer(op, name, position)
    if position.ndim:
        raise ValueError(f"{op}: {name} must be a scalar, got shape {position.shape}")
    return position if position.dtype == jnp.int64 else saturate_to_int32(position)


def _as_step(op: str, step: object) -> int:
    step = as_int(op, "a step", step)
    if step == 0:
        raise ValueError(f"{op}: a step must not be 0")
    return step


def check_position(op: str, position: Dim, axis: int, length: Dim, *, lowest: Dim) -> None:
    """A position that is known when tracing must lie on its axis."""
    if not is_symbolic_dim(length) and not lowest <= position < length:
        raise IndexError(
            f"{op}: index {position} is out of range for axis {axis} of length {length}"
        )
