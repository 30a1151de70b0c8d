"""The kernel behind `set_value` and `write_view`: write the elements of a walk, and only those.

Short innermost axes, such as the channels of a pixel, are unrolled into a *cell*. Of the other
axes, the last makes lines of cells, and the one before it planes of lines.
"""

import math
from typing import NamedTuple

import jax

from jaxops._base.strided import Axis, Walk
from jaxops._base.target import Target
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.buffers import CACHE_LINE, Buffer
from jaxops.lowering.native.runtime.builder import (
    Int,
    Variable,
    either,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from jaxops.lowering.native.runtime.launch import Words, launch

# The words that describe each axis: those of `Axis`, then those of its `TracedStart`. The number
# of a start that is not traced is -1.
_SIZE, _STRIDE, _VALUE_STRIDE, _START, _STEP, _LENGTH, _PITCH, _AXIS_WORDS = range(8)
# The processor's own prefetcher stops at each page, and cannot guess where the next line starts.
_LOOKAHEAD_BYTES = 4096
# The most moves that are unrolled.
_MOST_MOVES = 8


class _Move(NamedTuple):
    """Writing ``size`` neighbours, from as many elements of the value or, if ``repeats``, one."""

    offset: int = 0
    value_offset: int = 0
    size: int = 1
    repeats: bool = False


class _Pattern(NamedTuple):
    """What a kernel is compiled for.

    Attributes:
        cell: The moves that write one cell.
        group: The moves that write several cells of a line, for which one prefetch will do.
        group_size: How many cells those are.
    """

    cell: tuple[_Move, ...]
    group: tuple[_Move, ...]
    group_size: int


def _clip(axes: Buffer, axis: Int, starts: Buffer | None) -> tuple[Int, Int, Int]:
    """The range of an axis's positions that are inside the array, and its start's flat offset."""
    low, high, shift = Variable(0), Variable(axes[axis + _SIZE]), Variable(0)
    if starts is not None:
        with when(axes[axis + _START] >= 0):
            first, step = starts[axes[axis + _START]], axes[axis + _STEP]
            low.set(maximum(-(first // step), 0))
            high.set(minimum((axes[axis + _LENGTH] - 1 - first) // step + 1, high.get()))
            shift.set(first * axes[axis + _PITCH])
    return low.get(), high.get(), shift.get()


def _write_kernel(
    start: Int,
    stop: Int,
    offsets: Buffer,
    axes: Buffer,
    starts: Buffer | None,
    value: Buffer,
    x: Buffer,
    *,
    pattern: _Pattern,
) -> None:
    offset, ahead, value_ahead = offsets[0], offsets[1], offsets[2]
    inner, middle = axes.size - _AXIS_WORDS, axes.size - 2 * _AXIS_WORDS
    columns, lines = axes[inner + _SIZE], axes[middle + _SIZE]
    stride, value_stride = axes[inner + _STRIDE], axes[inner + _VALUE_STRIDE]
    line_stride, line_value_stride = axes[middle + _STRIDE], axes[middle + _VALUE_STRIDE]
    first_column, end_column, column_shift = _clip(axes, inner, starts)
    first_line, end_line, line_shift = _clip(axes, middle, starts)

    def write_moves(moves: tuple[_Move, ...], to: Int, source: Int) -> None:
        for move in moves:
            found = value.read(source, 1 if move.repeats else move.size, move.value_offset)
            x.write(to, vectors.spread(found, vectors.lanes_for(move.size)), move.size, move.offset)

    def write_group(to: Int, source: Int) -> None:
        x.prefetch(to + ahead)
        value.prefetch(source + value_ahead)
        write_moves(pattern.group, to, source)

    def write_line(to: Int, source: Int, count: Int) -> None:
        with either(count >= pattern.group_size) as (then, otherwise):
            with then:
                last = count - pattern.group_size  # This group may overlap the one before.
                for i in loop(0, last, pattern.group_size):
                    write_group(to + i * stride, source + i * value_stride)
                write_group(to + last * stride, source + last * value_stride)
            with otherwise:
                x.prefetch(to + ahead)
                for i in loop(0, count):
                    write_moves(pattern.cell, to + i * stride, source + i * value_stride)

    # Only a new plane costs any division.
    cells = lines * columns
    for plane in loop(start // cells, (stop - 1) // cells + 1):
        corner, value_corner = Variable(offset + line_shift + column_shift), Variable(0)
        rest, is_inside = Variable(plane), Variable(1)
        for outward in loop(_AXIS_WORDS, middle + 1, _AXIS_WORDS):
            axis = middle - outward
            i = rest.get() % axes[axis + _SIZE]
            rest.set(rest.get() // axes[axis + _SIZE])
            low, high, shift = _clip(axes, axis, starts)
            is_inside.set(where((low <= i) & (i < high), is_inside.get(), 0))
            corner.add(shift + i * axes[axis + _STRIDE])
            value_corner.add(i * axes[axis + _VALUE_STRIDE])

        with when(is_inside.get() == 1):
            # This part's range of items, counted from the start of the plane.
            begin, end = start - plane * cells, stop - plane * cells
            for line in loop(
                maximum(first_line, begin // columns), minimum(end_line, -(-end // columns))
            ):
                low = maximum(first_column, begin - line * columns)
                write_line(
                    corner.get() + line * line_stride + low * stride,
                    value_corner.get() + line * line_value_stride + low * value_stride,
                    minimum(end_column, end - line * columns) - low,
                )


def _along(axis: Axis, cell: tuple[_Move, ...], count: int) -> tuple[_Move, ...]:
    """The moves for ``count`` cells along an axis."""
    if cell == (_Move(),) and axis.stride == 1 and axis.value_stride in (0, 1):
        return (_Move(size=count, repeats=axis.value_stride == 0),)
    return tuple(
        move._replace(
            offset=move.offset + i * axis.stride,
            value_offset=move.value_offset + i * axis.value_stride,
        )
        for i in range(count)
        for move in cell
    )


def _unrolled(walk: Walk, itemsize: int) -> tuple[list[Axis], _Pattern]:
    """The axes that are left to loop over, of which there are at least two, and the pattern."""
    axes, per_line = list(walk.axes), CACHE_LINE // itemsize
    cell: tuple[_Move, ...] = (_Move(),)
    while len(axes) > 1 and not axes[-1].traced and axes[-1].size <= per_line:
        larger = _along(axes[-1], cell, axes[-1].size)
        if len(larger) > _MOST_MOVES:
            break
        cell = larger
        axes.pop()

    columns = axes[-1]
    size = max(1, per_line // max(1, abs(columns.stride)))
    if len(_along(columns, cell, size)) > 1:
        size = min(size, columns.size, _MOST_MOVES // len(cell))
    axes = [Axis(1, 0, 0), *axes] if len(axes) == 1 else axes
    return axes, _Pattern(cell, _along(columns, cell, size), size)


def _lookahead(lines: Axis, columns: Axis, itemsize: int) -> tuple[int, int]:
    """How many elements ahead to fetch the array and the value: on this line or a later one."""
    steps = max(16, _LOOKAHEAD_BYTES // (itemsize * max(1, abs(columns.stride))))
    axis, steps = (
        (columns, steps) if columns.size > 4 * steps else (lines, -(-steps // columns.size))
    )
    return steps * axis.stride, steps * axis.value_stride


def write(x: jax.Array, value: jax.Array, walk: Walk, target: Target) -> jax.Array:
    """``x`` with ``value`` written along the walk, in place. Each cell is an item."""
    axes, pattern = _unrolled(walk, x.dtype.itemsize)
    words: list[int] = []
    for axis in axes:
        words += [axis.size, axis.stride, axis.value_stride, *(axis.traced or (-1, 0, 0, 0))]
    offsets = [walk.offset, *_lookahead(axes[-2], axes[-1], x.dtype.itemsize)]
    return launch(
        _write_kernel,
        dict(pattern=pattern),
        (Words(offsets), Words(words), walk.starts, value),
        (x,),
        items=math.prod(axis.size for axis in axes),
        elements=math.prod(axis.size for axis in walk.axes),
        target=target,
    )[0]
