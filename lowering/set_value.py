"""Assigning to a strided window, in the form that is fastest for its shape."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import from_bits, to_bits
from jaxops._base.positions import Starts, first_positions, index_dtype, positions, wide_indices
from jaxops._base.slices import Span, View, Window, row_major, window_shape
from jaxops._base.target import Target
from jaxops._jax.shapes import Dim
from jaxops.lowering import chunks
from jaxops.lowering.narrow_floats import is_widened

# A position on one axis, which is known or traced.
Position = Dim | jax.Array
Form = Callable[[jax.Array, jax.Array, list[Position], Window], jax.Array]

# Rough nanoseconds for one element on a CPU, fitted to the patterns in benchmarks/assignment.py.
_SELECT, _SELECT_UNVECTORISED, _SCATTER_IN_RUN, _SCATTER_ALONE = 0.6, 2.5, 1.0, 4.0


def set_value(
    x: jax.Array, value: jax.Array, starts: Starts, *, window: Window, target: Target
) -> jax.Array:
    """``value`` has the rank of ``x``, and on each axis the span's count or length one."""
    if 0 in window_shape(window) or 0 in x.shape:
        return x
    with wide_indices(x):
        firsts = first_positions(x, starts, window)
        backward = [axis for axis, span in enumerate(window) if span.step < 0]
        for axis in backward:
            firsts[axis] -= window[axis].extent - 1
        window = tuple(
            Span(None if span.start is None else first, span.count, abs(span.step))
            for span, first in zip(window, firsts)
        )
        value = from_bits(lax.rev(to_bits(value), backward), x.dtype)
        return choose_form(x, window, target)(x, value, firsts, window)


def choose_form(x: jax.Array, window: Window, target: Target) -> Form:
    """The form for a window whose steps are positive."""
    traced = any(span.start is None for span in window)
    strided = [axis for axis, span in enumerate(window) if span.step > 1]
    if is_widened(x, target) and not target.symbolic:
        return select_everywhere
    if not traced and not strided:
        return update_slice
    if target.symbolic:
        return scatter
    if not traced and all(x.shape[axis] % window[axis].step == 0 for axis in strided):
        return split_axes
    box = math.prod(min(span.extent, n) for span, n in zip(window, x.shape))
    selected = math.prod(window_shape(window))
    moving = [span for span in window if span.count > 1]
    inner_step = moving[-1].step if moving else 1
    # A scatter moves whole runs only if no contiguous axis lies outside a strided one.
    steps = [span.step > 1 for span in moving]
    in_runs = inner_step == 1 and steps == sorted(steps, reverse=True)
    select_cost = box * (_SELECT if inner_step <= 2 else _SELECT_UNVECTORISED)
    if select_cost <= selected * (_SCATTER_IN_RUN if in_runs else _SCATTER_ALONE):
        return select_in_box
    return scatter if in_runs or traced or not target.plain_cpu else scatter_flat


def update_slice(
    x: jax.Array, value: jax.Array, firsts: list[Position], window: Window
) -> jax.Array:
    return _put_box(x, jnp.broadcast_to(value, window_shape(window)), firsts)


def split_axes(x: jax.Array, value: jax.Array, firsts: list[Position], window: Window) -> jax.Array:
    """Split each axis into ``(length / step, step)``, where the window is a plain slice."""
    shape = [n for length, s in zip(x.shape, window) for n in (length // s.step, s.step)]
    corner = [i for span in window for i in divmod(span.start, span.step)]
    block = lax.expand_dims(jnp.broadcast_to(value, window_shape(window)), range(1, len(shape), 2))
    return _put_box(x.reshape(shape), block, corner).reshape(x.shape)


def select_in_box(
    x: jax.Array, value: jax.Array, firsts: list[Position], window: Window
) -> jax.Array:
    """Rewrite the window's bounding box, keeping the elements between and outside its positions."""
    box = [min(span.extent, n) for span, n in zip(window, x.shape)]
    # The box stays inside `x`, so under a traced start the value moves within the box.
    corner = [
        jnp.clip(first, 0, length - n) if span.start is None else first
        for span, first, length, n in zip(window, firsts, x.shape, box)
    ]
    old = lax.dynamic_slice(x, _as_indices(x, corner), box, allow_negative_indices=False)
    shifts = [jnp.asarray(c - first, index_dtype(x)) for c, first in zip(corner, firsts)]
    return _put_box(x, _select(old, value, shifts, window), corner)


def select_everywhere(
    x: jax.Array, value: jax.Array, firsts: list[Position], window: Window
) -> jax.Array:
    """One elementwise pass in place, for dtypes of which XLA would make a wider copy."""
    return _select(x, value, [-first for first in _as_indices(x, firsts)], window)


def _select(old: jax.Array, value: jax.Array, shifts: list[jax.Array], window: Window) -> jax.Array:
    """``old`` with the value in the window, which starts ``shifts`` before it does."""
    bits, chosen = to_bits(value), jnp.ones(old.shape, bool)
    for axis, (span, shift) in enumerate(zip(window, shifts)):
        position = lax.iota(shift.dtype, old.shape[axis]) + shift
        exact = span.start is not None and span.extent == old.shape[axis]
        if exact and span.step == 1:
            continue
        step = jnp.asarray(span.step, shift.dtype)
        inside = (position >= 0) & (position < span.extent) & (lax.rem(position, step) == 0)
        chosen &= lax.broadcast_in_dim(inside, old.shape, [axis])
        if bits.shape[axis] > 1 and exact:
            bits = lax.slice_in_dim(jnp.repeat(bits, span.step, axis), 0, span.extent, axis=axis)
        elif bits.shape[axis] > 1:
            bits = jnp.take(bits, lax.div(position, step), axis, mode="clip")
    return from_bits(jnp.where(chosen, bits, to_bits(old)), old.dtype)


def scatter_flat(
    x: jax.Array, value: jax.Array, firsts: list[Position], window: Window
) -> jax.Array:
    """Scatter single elements into the flat array, in chunks whose positions stay in cache."""
    view = View.of(window, row_major(x.shape))
    value = jnp.broadcast_to(value, view.dims[:1] + value.shape[1:])
    size = chunks.rows_in_chunk(view.dims) or view.dims[0]
    block = view._replace(dims=(size, *view.dims[1:]))
    pattern = positions(block, index_dtype(x)).ravel()

    def chunk(start: jax.Array, pending: jax.Array, flat: jax.Array) -> jax.Array:
        where = pattern + start.astype(index_dtype(x)) * view.strides[0]
        some = jnp.broadcast_to(chunks.read(value, start, size), block.dims).ravel()
        return flat.at[where].set(some, mode="promise_in_bounds", wrap_negative_indices=False)

    count = view.dims[0]
    flat = chunks.for_chunks(chunk, x.ravel(), first=0, end=count, slots=count, size=size)
    return flat.reshape(x.shape)


def scatter(x: jax.Array, value: jax.Array, firsts: list[Position], window: Window) -> jax.Array:
    """Scatter one block for each position on the strided and traced axes."""
    stepped = [axis for axis, span in enumerate(window) if span.step > 1 or span.start is None]
    whole = [axis for axis in range(x.ndim) if axis not in stepped]
    grid = [window[axis].count for axis in stepped]
    indexed = [axis for axis in range(x.ndim) if not window[axis].covers(x.shape[axis])]
    columns = [jnp.full(grid, firsts[axis], index_dtype(x)) for axis in indexed]
    for i, axis in enumerate(stepped):
        steps = lax.broadcasted_iota(index_dtype(x), grid, i) * window[axis].step
        columns[indexed.index(axis)] += steps
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(len(stepped), x.ndim)),
        inserted_window_dims=tuple(stepped),
        scatter_dims_to_operand_dims=tuple(indexed),
    )
    blocks = jnp.broadcast_to(value, window_shape(window)).transpose(*stepped, *whole)
    return lax.scatter(x, jnp.stack(columns, -1), blocks, numbers, unique_indices=True, mode="drop")


def _as_indices(x: jax.Array, corner: Sequence[Position]) -> list[jax.Array]:
    return [jnp.asarray(i, index_dtype(x)) for i in corner]


def _put_box(x: jax.Array, block: jax.Array, corner: Sequence[Position]) -> jax.Array:
    return lax.dynamic_update_slice(x, block, _as_indices(x, corner), allow_negative_indices=False)
