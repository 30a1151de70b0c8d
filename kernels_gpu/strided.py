"""Moving the elements of a strided selection, and only those, into or out of a flat array."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import from_bits, to_bits
from jaxops._base.positions import Starts, first_positions, wide_indices
from jaxops._base.slices import View, Window, row_major
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.pallas import interpreted
from jaxops.kernels_gpu.runtime.program import NARROW_POSITIONS, Program, Ref, Route, position_dtype
from jaxops.kernels_gpu.runtime.tiles import Tiling


class Axis(NamedTuple):
    """One axis of a selection.

    Attributes:
        size: How many positions it has.
        stride: The distance between them in the flat array.
        value_stride: The same in the value, which is zero where that is broadcast.
        traced: If the start is traced: its operand's number, the step, and the length and stride
            of the array's axis.
    """

    size: int
    stride: int
    value_stride: int
    traced: tuple[int, int, int, int] | None = None


def view_axes(view: View, value_shape: Sequence[int]) -> list[Axis]:
    value_strides = [0 if n == 1 else s for n, s in zip(value_shape, row_major(value_shape))]
    return [Axis(*fields) for fields in zip(view.dims, view.strides, value_strides)]


def window_refusal(x: jax.Array, window: Window) -> str | None:
    """A window with a traced start may reach so far past ``x`` that its positions overflow."""
    for span, length, pitch in zip(window, x.shape, row_major(x.shape)):
        reach = max(span.extent, abs(span.step))
        if span.start is None and reach > length and reach * pitch >= NARROW_POSITIONS:
            return "the window reaches 2**30 elements or more, and past the array"
    return None


def window_axes(
    x: jax.Array, starts: Starts, window: Window, value_shape: Sequence[int]
) -> tuple[list[Axis], int, jax.Array | None]:
    pitches = row_major(x.shape)
    view = View.of(tuple(span._replace(start=span.start or 0) for span in window), pitches)
    axes = view_axes(view, value_shape)
    traced = [axis for axis, span in enumerate(window) if span.start is None]
    for number, i in enumerate(traced):
        axes[i] = axes[i]._replace(traced=(number, window[i].step, x.shape[i], pitches[i]))
    if not traced:
        return axes, view.offset, None
    with wide_indices(x):
        firsts = first_positions(x, starts, window)
        return (
            axes,
            view.offset,
            jnp.stack([firsts[i] for i in traced]).astype(position_dtype(x.size)),
        )


def _coalesce(axes: Sequence[Axis]) -> list[Axis]:
    """Join neighbours that step as one, so that the innermost run is as long as it can be."""
    joined: list[Axis] = []
    for axis in axes:
        if axis.size == 1 and not axis.traced:
            continue
        continued = Axis(0, axis.size * axis.stride, axis.size * axis.value_stride, axis.traced)
        if joined and not axis.traced and joined[-1]._replace(size=0) == continued:
            axis = axis._replace(size=joined.pop().size * axis.size)
        joined.append(axis)
    return joined or [Axis(1, 1, 1)]


def move(
    name: str,
    flat: jax.Array,
    value: jax.Array | None,
    axes: Sequence[Axis],
    offset: int,
    starts: jax.Array | None,
    route: Route,
) -> jax.Array:
    """Write ``value`` to the selection in place, or without a value, read the selection."""
    *outer, inner = _coalesce(axes)
    tiling = Tiling.of(math.prod(axis.size for axis in outer), inner.size)
    size = tiling.height * tiling.width
    dtype = position_dtype(max(flat.size, size if value is None else 0))

    def kernel(program: Program, inputs: tuple[Ref, Ref], out: Ref) -> None:
        source, starts = inputs
        rest = tiling.row_numbers(program.number, dtype)
        columns = tiling.column_numbers(program.number, dtype)
        selected = inside = (rest < tiling.height) & (columns < tiling.width)
        coordinates = [(inner, columns)]
        for axis in reversed(outer):
            coordinates.append((axis, lax.rem(rest, jnp.asarray(axis.size, dtype))))
            rest = lax.div(rest, jnp.asarray(axis.size, dtype))
        where, slot = jnp.full(selected.shape, offset, dtype), jnp.zeros(selected.shape, dtype)
        for axis, i in coordinates:
            where, slot = where + i * axis.stride, slot + i * axis.value_stride
            if axis.traced:
                number, step, length, pitch = axis.traced
                first = program.load(starts, (jnp.int32(number),), True).astype(dtype)
                where += first * pitch
                inside &= (first + i * step >= 0) & (first + i * step < length)
        if value is None:
            program.store(out, (slot,), program.load(source, (where,), inside), selected)
        else:
            program.store(out, (where,), program.load(source, (slot,), inside), inside)

    # The interpreter would pass 16-bit floats through float32, which changes a NaN's payload.
    carried = to_bits if route is interpreted else jnp.asarray
    source = carried(flat if value is None else value.ravel())
    out = jax.ShapeDtypeStruct((size,), source.dtype) if value is None else carried(flat)
    (moved,) = launch(name, kernel, tiling.programs, (source, starts), [out], route=route)
    return from_bits(moved, flat.dtype)
