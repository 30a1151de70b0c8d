"""The kernel behind `set_value` and `write_view`: write the elements of a walk, and only those."""

import math
from collections.abc import Callable

import jax
import numpy as np
from numba import njit

from jaxops._base.strided import Axis, Walk
from jaxops._base.target import Target
from jaxops.lowering.native.runtime.buffers import (
    CACHE_LINE,
    Buffer,
    copy_cache_line,
    prefetch_element,
)
from jaxops.lowering.native.runtime.launch import Words, launch

# The words that describe each axis: those of `Axis`, then those of its `TracedStart`. The number
# of a start that is not traced is -1.
_SIZE, _STRIDE, _VALUE_STRIDE, _START, _STEP, _LENGTH, _PITCH, _AXIS_WORDS = range(8)
# The processor's own prefetcher stops at each page, and cannot guess where the next line starts.
_LOOKAHEAD_BYTES = 4096


@njit(error_model="numpy")
def _clip(axes: Buffer, axis: int, starts: Buffer) -> tuple[int, int, int]:
    """The range of an axis's positions that are inside the array, and its start's flat offset."""
    size, number = axes[axis + _SIZE], axes[axis + _START]
    if number < 0:
        return 0, size, 0
    first, step, length = starts[number], axes[axis + _STEP], axes[axis + _LENGTH]
    low, high = max(0, -(first // step)), min(size, (length - 1 - first) // step + 1)
    return low, high, first * axes[axis + _PITCH]


def _write_kernel(per_cache_line: int) -> Callable[..., None]:
    def kernel(
        start: int,
        stop: int,
        offsets: Buffer,
        axes: Buffer,
        starts: Buffer,
        value: Buffer,
        x: Buffer,
    ) -> None:
        offset, ahead, value_ahead = offsets[0], offsets[1], offsets[2]
        # The last two axes make planes of lines. Only a new plane costs any division.
        inner, middle = axes.size - _AXIS_WORDS, axes.size - 2 * _AXIS_WORDS
        columns, lines = axes[inner + _SIZE], axes[middle + _SIZE]
        stride, value_stride = axes[inner + _STRIDE], axes[inner + _VALUE_STRIDE]
        first_column, end_column, column_shift = _clip(axes, inner, starts)
        first_line, end_line, line_shift = _clip(axes, middle, starts)

        for plane in range(start // (lines * columns), (stop - 1) // (lines * columns) + 1):
            corner, value_corner, inside = offset + line_shift + column_shift, 0, True
            rest = plane
            for axis in range(middle - _AXIS_WORDS, -1, -_AXIS_WORDS):
                rest, i = divmod(rest, axes[axis + _SIZE])
                low, high, shift = _clip(axes, axis, starts)
                inside &= low <= i < high
                corner += shift + i * axes[axis + _STRIDE]
                value_corner += i * axes[axis + _VALUE_STRIDE]
            if not inside:
                continue

            # This part's range of items, counted from the start of the plane.
            begin, end = start - plane * lines * columns, stop - plane * lines * columns
            for line in range(max(first_line, begin // columns), min(end_line, -(-end // columns))):
                low = max(first_column, begin - line * columns)
                count = min(end_column, end - line * columns) - low
                to = corner + line * axes[middle + _STRIDE] + low * stride
                source = value_corner + line * axes[middle + _VALUE_STRIDE] + low * value_stride
                copied = count - count % per_cache_line if stride == value_stride == 1 else 0
                for i in range(0, copied, per_cache_line):
                    prefetch_element(x, to + i + ahead)
                    prefetch_element(value, source + i + value_ahead)
                    copy_cache_line(x, to + i, value, source + i)
                if stride == 1 and value_stride == 0:  # apart, so that LLVM vectorises it
                    for i in range(count):
                        x[to + i] = value[source]
                    continue
                for i in range(max(copied, 0), count):
                    prefetch_element(x, to + i * stride + ahead)
                    x[to + i * stride] = value[source + i * value_stride]

    return kernel


def _lookahead(lines: Axis, columns: Axis, itemsize: int) -> tuple[int, int]:
    """How many elements ahead to fetch the array and the value: on this line or a later one."""
    steps = max(16, _LOOKAHEAD_BYTES // (itemsize * max(1, abs(columns.stride))))
    axis, steps = (
        (columns, steps) if columns.size > 4 * steps else (lines, -(-steps // columns.size))
    )
    return steps * axis.stride, steps * axis.value_stride


def write(x: jax.Array, value: jax.Array, walk: Walk, target: Target) -> jax.Array:
    """``x`` with ``value`` written along the walk, in place. Each element is an item."""
    axes = (Axis(1, 0, 0), *walk.axes)[len(walk.axes) > 1 :]
    words: list[int] = []
    for axis in axes:
        words += [axis.size, axis.stride, axis.value_stride, *(axis.traced or (-1, 0, 0, 0))]
    starts = np.zeros(1, np.int32) if walk.starts is None else walk.starts
    size = math.prod(axis.size for axis in axes)
    inputs = (
        Words([walk.offset, *_lookahead(axes[-2], axes[-1], x.dtype.itemsize)]),
        Words(words),
        starts,
        value,
    )
    return launch(
        _write_kernel,
        (CACHE_LINE // x.dtype.itemsize,),
        inputs,
        (x,),
        items=size,
        elements=size,
        target=target,
    )[0]
