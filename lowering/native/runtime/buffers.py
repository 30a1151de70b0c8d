"""The type in which a kernel sees an operand, a result, or room of its own."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.builder import INT32, WORD, Int, as_word, builder, leave, when
from jaxops.lowering.native.runtime.pointers import call_named, on_stack, pointer_to

CACHE_LINE = 64


def checks_bounds() -> bool:
    """Whether kernels are to check every access, and fail the call at one outside its buffer."""
    return os.environ.get("JAXOPS_CHECK_BOUNDS") == "1"


def check_range(first: Int | int, count: int, length: Int) -> None:
    if checks_bounds():
        with when((Int.of(first) < 0) | (length - count < first)):
            leave(1)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A row-major matrix. Indices count the elements of the flat matrix, and never wrap.

    ``x[i]`` reads or writes an element of a buffer of signed integers.
    """

    dtype: np.dtype
    address: Int
    rows: Int
    width: Int
    size: Int

    @staticmethod
    def scratch(dtype: DTypeLike, size: int) -> Buffer:
        """One row on the stack."""
        dtype = np.dtype(dtype)
        address = on_stack(-(-size * dtype.itemsize // 8))
        return Buffer(dtype, address, Int.of(1), Int.of(size), Int.of(size))

    def _pointer(self, index: Int | int, count: int, offset: int = 0) -> ir.Value:
        """An offset is added last, so that LLVM lets neighbouring accesses share a register."""
        if checks_bounds():
            check_range(index + offset, count, self.size)
        element = vectors.memory_type(self.dtype)
        first = pointer_to(self.address, element, index)
        return builder().gep(first, [WORD(offset)], source_etype=element) if offset else first

    def __getitem__(self, index: Int | int) -> Int:
        element = builder().load(self._pointer(index, 1), typ=vectors.memory_type(self.dtype))
        return Int(builder().sext(element, WORD))

    def __setitem__(self, index: Int | int, x: Int | int) -> None:
        element = builder().trunc(as_word(x), vectors.memory_type(self.dtype))
        builder().store(element, self._pointer(index, 1))

    def read(self, index: Int | int, count: int = 1, offset: int = 0) -> ir.Value:
        """A vector in memory form, with zeros after the elements, up to a power of two."""
        kind = ir.VectorType(vectors.memory_type(self.dtype), count)
        x = builder().load(self._pointer(index, count, offset), typ=kind, align=1)
        return vectors.resized(x, count, vectors.lanes_for(count))

    def write(self, index: Int | int, x: ir.Value, count: int = 1, offset: int = 0) -> None:
        """The first ``count`` lanes of a vector in memory form."""
        builder().store(
            vectors.resized(x, count, count), self._pointer(index, count, offset), align=1
        )

    def prefetch(self, index: Int) -> None:
        """Start to fetch an element. This is only a hint, so the element need not exist."""
        pointer = pointer_to(self.address, vectors.memory_type(self.dtype), index)
        for_reading, into_all_caches, as_data = INT32(0), INT32(3), INT32(1)
        call_named(
            "llvm.prefetch.p0", ir.VoidType(), [pointer, for_reading, into_all_caches, as_data]
        )
