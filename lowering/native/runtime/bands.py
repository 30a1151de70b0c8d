"""What a kernel does with a band: neighbouring columns of a row, held in registers.

The width of a row is known when its kernel is emitted, so bands fit it exactly and need no mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir

from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.buffers import CACHE_LINE, Buffer, check_range
from jaxops.lowering.native.runtime.builder import Int, allocate, builder, loop

_BYTES_AHEAD = 2**14

Combine = Callable[[ir.Value, ir.Value], ir.Value]


@dataclass(frozen=True, eq=False)
class Band:
    """The place of a band.

    Attributes:
        row_width: The columns in a whole row.
        lanes: The columns in each of its vectors but the last, which may have fewer.
        start: Its first column.
        width: Its columns.
    """

    row_width: int
    lanes: int
    start: Int | int
    width: int

    @staticmethod
    def row(width: int, dtype: np.dtype) -> Band:
        """A whole row, in vectors of a cache line of ``dtype``."""
        return Band(width, CACHE_LINE // dtype.itemsize, 0, width)

    def split(self, most: int) -> Iterator[Band]:
        """Loop over as few bands as have at most ``most`` columns, which is a multiple of `lanes`.

        The body is emitted at most twice: for the bands of one width, and for a narrower last one.
        """
        bands = -(-self.width // most)
        width = -(-self.width // (bands * self.lanes)) * self.lanes
        covered = self.width - self.width % width
        if covered > width:
            for offset in loop(0, covered, width):
                yield replace(self, start=self.start + offset, width=width)
        elif covered:
            yield replace(self, width=width)
        if covered < self.width:
            yield replace(self, start=self.start + covered, width=self.width - covered)

    def within(self, outer: Band) -> Band:
        """The same band, in a buffer that holds only ``outer``."""
        return Band(outer.width, self.lanes, Int.of(self.start) - outer.start, self.width)

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """For each vector, its first column within the band, and how many it holds."""
        return [(i, min(self.lanes, self.width - i)) for i in range(0, self.width, self.lanes)]


@dataclass(frozen=True, eq=False)
class Lanes:
    """The elements of a band, as a vector in memory form for each of its pieces."""

    dtype: np.dtype
    vectors: list[ir.Value]

    def working(self) -> list[ir.Value]:
        return [vectors.to_working(x, self.dtype) for x in self.vectors]

    def astype(self, dtype: np.dtype) -> Lanes:
        if dtype == self.dtype:
            return self
        return Lanes(dtype, [vectors.to_memory(x, dtype) for x in self.working()])


def _first_index(buffer: Buffer, row: Int | int, band: Band) -> Int:
    check_range(row, 1, buffer.rows)
    check_range(band.start, band.width, buffer.width)
    return Int.of(row * band.row_width + band.start)


def load(buffer: Buffer, row: Int | int, band: Band) -> Lanes:
    first = _first_index(buffer, row, band)
    return Lanes(buffer.dtype, [buffer.read(first, count, i) for i, count in band.pieces])


def store(buffer: Buffer, row: Int | int, band: Band, lanes: Lanes) -> None:
    """Write the lanes bit for bit if they have the buffer's dtype, and round them if not."""
    first = _first_index(buffer, row, band)
    for (i, count), x in zip(band.pieces, lanes.astype(buffer.dtype).vectors):
        buffer.write(first, x, count, i)


def fill(buffer: Buffer, row: Int, band: Band, element: ir.Value) -> None:
    """Write a vector of one lane, in memory form, to every column of a band of any width."""
    for part in band.split(4 * band.lanes):
        spread = [vectors.spread(element, vectors.lanes_for(count)) for _, count in part.pieces]
        store(buffer, row, part, Lanes(buffer.dtype, spread))


def lookahead(buffer: Buffer, width: int) -> int:
    """How many rows ahead to fetch: enough to hide a miss, and few enough to stay in the cache."""
    return min(max(_BYTES_AHEAD // (width * buffer.dtype.itemsize), 8), 48)


def prefetch(buffer: Buffer, row: Int, band: Band) -> None:
    """Start to fetch a band. This is only a hint, so the row need not exist."""
    first, per_line = row * band.row_width + band.start, CACHE_LINE // buffer.dtype.itemsize
    for i in range(0, band.width, per_line):
        buffer.prefetch(first + i)
    # A buffer starts on a cache line, but these rows do not, so a band may reach into one more.
    if band.row_width % per_line and per_line % band.row_width:
        buffer.prefetch(first + (band.width - 1))


class Total:
    """A band of float32, float64 or int32 that a loop or a branch may change."""

    def __init__(self, band: Band, dtype: np.dtype, initial: float) -> None:
        self._dtype, self._element = dtype, vectors.working_type(dtype)
        self._lanes = [vectors.lanes_for(count) for _, count in band.pieces]
        self._pointers = [allocate(ir.VectorType(self._element, n)) for n in self._lanes]
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(self._dtype, [builder().load(x) for x in self._pointers])

    def set(self, number: float) -> None:
        for pointer, lanes in zip(self._pointers, self._lanes):
            builder().store(vectors.constant(self._element, number, lanes), pointer)

    def include(self, combine: Combine, term: Lanes, weight: ir.Value | None = None) -> None:
        """Combine the total with a term, times a vector of one lane if there is one."""
        for pointer, x in zip(self._pointers, term.astype(self._dtype).vectors):
            if weight is not None:
                x = vectors.multiply(x, self._spread(weight, x.type.count))
            builder().store(combine(builder().load(pointer), x), pointer)

    def include_in_each_lane(self, combine: Combine, x: ir.Value) -> None:
        """Combine the total with a vector of one lane."""
        self.include(combine, Lanes(self._dtype, [self._spread(x, n) for n in self._lanes]))

    def add_products(self, terms: list[ir.Value], factor: ir.Value) -> None:
        """Add working vectors times a vector of one lane, with no rounding in between."""
        for pointer, x in zip(self._pointers, terms):
            spread, old = self._spread(factor, x.type.count), builder().load(pointer)
            builder().store(vectors.multiply_add(x, spread, old), pointer)

    def _spread(self, x: ir.Value, lanes: int) -> ir.Value:
        return vectors.spread(vectors.convert(x, self._element), lanes)
