"""Moving the elements of a strided selection, and only those, into or out of a flat array."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import from_bits, to_bits
from jaxops._base.slices import Window, row_major
from jaxops._base.strided import Walk
from jaxops.kernels_gpu.runtime.interpreter import interpreted
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import NARROW_POSITIONS, Program, Ref, Route, position_dtype
from jaxops.kernels_gpu.runtime.tiles import Tiling


def window_refusal(x: jax.Array, window: Window) -> str | None:
    """A window with a traced start may reach so far past ``x`` that its positions overflow."""
    for span, length, pitch in zip(window, x.shape, row_major(x.shape)):
        reach = max(span.extent, abs(span.step))
        if span.start is None and reach > length and reach * pitch >= NARROW_POSITIONS:
            return "the window reaches 2**30 elements or more, and past the array"
    return None


def move(
    name: str,
    flat: jax.Array,
    value: jax.Array | None,
    walk: Walk,
    route: Route,
) -> jax.Array:
    """Write ``value`` to the selection in place, or without a value, read the selection."""
    *outer, inner = walk.axes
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
        where = jnp.full(selected.shape, walk.offset, dtype)
        slot = jnp.zeros(selected.shape, dtype)
        for axis, i in coordinates:
            where = where + i * axis.stride
            slot = slot + i * axis.value_stride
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
    starts = walk.starts if walk.starts is None or dtype != jnp.int32 else walk.starts.astype(dtype)
    (moved,) = launch(name, kernel, tiling.programs, (source, starts), [out], route=route)
    return from_bits(moved, flat.dtype)
