"""The type in which a kernel sees an operand or a result.

A buffer is a row-major matrix with the attributes ``rows``, ``width`` and ``size``. ``x[i]`` reads
or writes element ``i`` of the flat matrix, as a 64-bit integer that holds its bits. Indices never
wrap. They are checked if ``NUMBA_BOUNDSCHECK=1``, in every function of this package.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

from jaxops.lowering.native.runtime.pointers import WORD, emits

# A buffer as a kernel's argument. Its methods exist only in compiled code.
Buffer = Any

_FIELDS = ("address", "rows", "width", "size")
CACHE_LINE = 64
# Past this many bytes of a row, the processor's own prefetcher has caught on.
_PREFETCHED_BYTES = 1024


class BufferType(types.Type):
    """Numba's type for a buffer. Its dtype may be one that Numba lacks, such as bfloat16."""

    def __init__(self, dtype: np.dtype) -> None:
        self.element = dtype
        super().__init__(f"Buffer({dtype.name})")


@register_model(BufferType)
class _BufferModel(models.StructModel):
    def __init__(self, manager: Any, kind: BufferType) -> None:
        super().__init__(manager, kind, [(name, types.int64) for name in _FIELDS])


for _name in _FIELDS:
    make_attribute_wrapper(BufferType, _name, _name)


def bits_type(dtype: np.dtype) -> ir.IntType:
    return ir.IntType(8 * dtype.itemsize)


class Memory(NamedTuple):
    """A buffer, for the code that emits LLVM instructions."""

    context: Any
    builder: ir.IRBuilder
    dtype: np.dtype
    address: ir.Value
    rows: ir.Value
    width: ir.Value
    size: ir.Value

    @classmethod
    def of(cls, context: Any, builder: ir.IRBuilder, kind: BufferType, x: ir.Value) -> "Memory":
        return cls(context, builder, kind.element, *cgutils.unpack_tuple(builder, x, len(_FIELDS)))

    @classmethod
    def each(cls, context: Any, builder: ir.IRBuilder, kind: Any, x: ir.Value) -> list["Memory"]:
        """Every buffer in a buffer, in None, or in nested tuples of those."""
        if isinstance(kind, BufferType):
            return [cls.of(context, builder, kind, x)]
        members = enumerate(() if kind == types.none else kind)
        return [
            found
            for i, member in members
            for found in cls.each(context, builder, member, builder.extract_value(x, i))
        ]

    def check(self, index: ir.Value, end: ir.Value) -> None:
        if self.context.enable_boundscheck:
            cgutils.do_boundscheck(self.context, self.builder, index, end)

    def address_of(self, index: ir.Value) -> ir.Value:
        """Of an element of the flat matrix, whether or not there is one."""
        return self.builder.add(self.address, self.builder.mul(index, WORD(self.dtype.itemsize)))

    def pointer(self, index: ir.Value) -> ir.Value:
        """To the bits of an element of the flat matrix."""
        self.check(index, self.size)
        first = self.builder.inttoptr(self.address, bits_type(self.dtype).as_pointer())
        return self.builder.gep(first, [index])


@type_callable(operator.getitem)
def _type_of_element(_: Any) -> Any:
    return lambda x, index: types.int64 if isinstance(x, BufferType) else None


@type_callable(operator.setitem)
def _type_of_assignment(_: Any) -> Any:
    return lambda x, index, value: types.void if isinstance(x, BufferType) else None


@lower_builtin(operator.getitem, BufferType, types.Integer)
def _read_element(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    x, index = arguments
    bits = builder.load(Memory.of(context, builder, signature.args[0], x).pointer(index))
    return builder.sext(bits, WORD)


@lower_builtin(operator.setitem, BufferType, types.Integer, types.Integer)
def _write_element(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
    x, index, value = arguments
    memory = Memory.of(context, builder, signature.args[0], x)
    builder.store(builder.trunc(value, bits_type(memory.dtype)), memory.pointer(index))
    return context.get_dummy_value()


@intrinsic
def copy_cache_line(_: Any, to: Any, at: Any, source: Any, start: Any) -> Any:
    """Copy ``CACHE_LINE`` bytes, from ``source[start]`` on to ``to[at]`` on."""
    count = CACHE_LINE // to.element.itemsize

    def emit(context: Any, builder: ir.IRBuilder, *ends: Any) -> None:
        pointers = []
        for kind, x, first in ((to, *ends[:2]), (source, *ends[2:])):
            memory = Memory.of(context, builder, kind, x)
            memory.check(builder.add(first, WORD(count - 1)), memory.size)
            pointers.append(memory.pointer(first))
        cgutils.raw_memcpy(builder, *pointers, WORD(count), to.element.itemsize)

    return emits(types.void(to, types.int64, source, types.int64), emit)


@intrinsic
def prefetch_element(_: Any, buffer: Any, index: Any) -> Any:
    """Start to fetch ``buffer[index]``. This is only a hint, so the element need not exist."""

    def emit(context: Any, builder: ir.IRBuilder, x: Any, index: Any) -> None:
        _emit_prefetch(builder, Memory.of(context, builder, buffer, x).address_of(index))

    return emits(types.void(buffer, types.int64), emit)


@intrinsic
def prefetch_row(_: Any, buffers: Any, row: Any) -> Any:
    """Start to fetch a row of each buffer. This is only a hint, so the row need not exist."""

    def emit(context: Any, builder: ir.IRBuilder, values: Any, row: Any) -> None:
        for memory in Memory.each(context, builder, buffers, values):
            row_bytes = builder.mul(memory.width, WORD(memory.dtype.itemsize))
            start = builder.add(memory.address, builder.mul(row, row_bytes))
            is_short = builder.icmp_signed("<", row_bytes, WORD(_PREFETCHED_BYTES))
            end = builder.add(start, builder.select(is_short, row_bytes, WORD(_PREFETCHED_BYTES)))
            first_line = builder.and_(start, WORD(-CACHE_LINE))
            with cgutils.for_range_slice(builder, first_line, end, WORD(CACHE_LINE)) as (line, _):
                _emit_prefetch(builder, line)

    return emits(types.void(buffers, types.int64), emit)


def _emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    function = builder.module.declare_intrinsic("llvm.prefetch", fnty=kind)
    for_reading, into_all_caches, as_data = flag(0), flag(3), flag(1)
    builder.call(
        function, [builder.inttoptr(address, pointer), for_reading, into_all_caches, as_data]
    )
