"""Emitting LLVM instructions on vectors: moving them to and from memory, and converting them.

LLVM splits a vector of any length into the registers of the machine that it compiles for. A vector
in memory form holds the bits of its dtype as integers. In working form it is float32, float64,
int32 or one-bit integers: the 16-bit floats are worked on as float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from jaxops.lowering.native.runtime.buffers import Memory, bits_type
from jaxops.lowering.native.runtime.pointers import WORD

BIT, INT32, FLOAT32, FLOAT64 = ir.IntType(1), ir.IntType(32), ir.FloatType(), ir.DoubleType()
_MOST_LANES = 64
# Narrow rows that need a mask anyway share one kernel.
_LEAST_MASKED_LANES = 16


class Banding(NamedTuple):
    """How a row is cut into bands of columns, each of which is one vector.

    Attributes:
        lanes: The columns in a band.
        ragged: Whether the last band runs past the end of the row, and so needs a mask.
    """

    lanes: int
    ragged: bool

    @classmethod
    def of(cls, width: int, *, whole: bool = False) -> "Banding":
        """Bands that fit in registers, or with ``whole`` one band for the row."""
        lanes = 1 << (width - 1).bit_length()
        lanes = lanes if whole else min(lanes, _MOST_LANES)
        ragged = width % lanes != 0
        return cls(max(lanes, _LEAST_MASKED_LANES) if ragged else lanes, ragged)


def constant(element: ir.Type, value: Any, lanes: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, lanes), [element(value)] * lanes)


def constant_like(x: ir.Value, value: Any) -> ir.Constant:
    return constant(x.type.element, value, x.type.count)


def numbers(first: int, lanes: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(INT32, lanes), [INT32(first + i) for i in range(lanes)])


def halves(builder: ir.IRBuilder, x: ir.Value) -> list[ir.Value]:
    lanes = x.type.count // 2
    return [builder.shuffle_vector(x, x, numbers(first, lanes)) for first in (0, lanes)]


def retyped(x: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, x.type.count)


def spread(builder: ir.IRBuilder, x: ir.Value, lanes: int) -> ir.Value:
    """A scalar, or a vector of one lane, in every lane. A longer vector stays as it is."""
    if not isinstance(x.type, ir.VectorType):
        x = builder.insert_element(ir.Constant(ir.VectorType(x.type, 1), None), x, INT32(0))
    return builder.shuffle_vector(x, x, constant(INT32, 0, lanes)) if x.type.count < lanes else x


def call_intrinsic(
    builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Call ``llvm.<name>``, where ``name`` includes the suffixes of the overloaded types."""
    kind = ir.FunctionType(result, [x.type for x in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments)


def suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def lanes_below(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    """The mask of the first ``count`` lanes."""
    count = builder.select(builder.icmp_signed("<", count, WORD(lanes)), count, WORD(lanes))
    return builder.icmp_signed(
        "<", numbers(0, lanes), spread(builder, builder.trunc(count, INT32), lanes)
    )


def _locate(
    memory: Memory, row: ir.Value, column: ir.Value, banding: Banding
) -> tuple[ir.Value, ir.Value | None]:
    """The pointer to a band, and its mask if it needs one."""
    builder = memory.builder
    memory.check(row, memory.rows)
    memory.check(
        builder.add(column, WORD(0 if banding.ragged else banding.lanes - 1)), memory.width
    )
    first = memory.pointer(builder.add(builder.mul(row, memory.width), column))
    pointer = builder.bitcast(
        first, ir.VectorType(bits_type(memory.dtype), banding.lanes).as_pointer()
    )
    if not banding.ragged:
        return pointer, None
    return pointer, lanes_below(builder, builder.sub(memory.width, column), banding.lanes)


def load(memory: Memory, row: ir.Value, column: ir.Value, banding: Banding) -> ir.Value:
    """A band in memory form. Lanes past the end of the row are zero."""
    pointer, mask = _locate(memory, row, column, banding)
    if mask is None:
        return memory.builder.load(pointer, align=1)
    zeros = constant(bits_type(memory.dtype), 0, banding.lanes)
    name = f"masked.load.{suffix(zeros.type)}.p0"
    return call_intrinsic(memory.builder, name, zeros.type, [pointer, INT32(1), mask, zeros])


def store(memory: Memory, row: ir.Value, column: ir.Value, banding: Banding, x: ir.Value) -> None:
    """Write a band that is in memory form."""
    pointer, mask = _locate(memory, row, column, banding)
    if mask is None:
        memory.builder.store(x, pointer, align=1)
    else:
        name = f"masked.store.{suffix(x.type)}.p0"
        call_intrinsic(memory.builder, name, ir.VoidType(), [x, pointer, INT32(1), mask])


def working_type(dtype: np.dtype) -> ir.Type:
    return {"bool": BIT, "int32": INT32, "float64": FLOAT64}.get(dtype.name, FLOAT32)


def to_working(builder: ir.IRBuilder, bits: ir.Value, dtype: np.dtype) -> ir.Value:
    result = retyped(bits, working_type(dtype))
    if dtype == jnp.bool_:
        return builder.trunc(bits, result)
    if dtype == jnp.float16:
        return builder.fpext(builder.bitcast(bits, retyped(bits, ir.HalfType())), result)
    if dtype == jnp.bfloat16:  # the upper half of a float32
        bits = builder.zext(bits, retyped(bits, INT32))
        bits = builder.shl(bits, constant_like(bits, 16))
    return builder.bitcast(bits, result)


def to_memory(builder: ir.IRBuilder, x: ir.Value, dtype: np.dtype) -> ir.Value:
    """A working vector as the bits of ``dtype``, rounded to the nearest value, ties to even."""
    x, result = convert(builder, x, working_type(dtype)), retyped(x, bits_type(dtype))
    if dtype == jnp.bool_:
        return builder.zext(x, result)
    if dtype == jnp.float16:
        x = builder.fptrunc(x, retyped(x, ir.HalfType()))
    if dtype != jnp.bfloat16:
        return builder.bitcast(x, result)
    bits = builder.bitcast(x, retyped(x, INT32))
    is_odd = builder.and_(builder.lshr(bits, constant_like(bits, 16)), constant_like(bits, 1))
    rounded = builder.add(builder.add(bits, constant_like(bits, 0x7FFF)), is_odd)
    # Rounding could carry a NaN's payload over into its sign.
    is_nan = builder.fcmp_unordered("uno", x, x)
    rounded = builder.select(is_nan, constant_like(bits, 0x7FC00000), rounded)
    return builder.trunc(builder.lshr(rounded, constant_like(bits, 16)), result)


def is_float(x: ir.Value) -> bool:
    return x.type.element in (FLOAT32, FLOAT64)


def convert(builder: ir.IRBuilder, x: ir.Value, element: ir.Type) -> ir.Value:
    """A working vector in another working type, by XLA's rules."""
    source, result = x.type.element, retyped(x, element)
    if source == element:
        return x
    if element == BIT:
        return compare(builder, "!=", x, constant_like(x, 0))
    if source == BIT:
        return builder.select(x, *(constant(element, n, x.type.count) for n in (1, 0)))
    if source == INT32:
        return builder.sitofp(x, result)
    if element == INT32:
        return call_intrinsic(builder, f"fptosi.sat.{suffix(result)}.{suffix(x.type)}", result, [x])
    return builder.fpext(x, result) if element == FLOAT64 else builder.fptrunc(x, result)


def compare(builder: ir.IRBuilder, relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
    """Only ``"!="`` holds for a NaN."""
    if is_float(x):
        return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(
            relation, x, y
        )
    return (builder.icmp_unsigned if x.type.element == BIT else builder.icmp_signed)(relation, x, y)


def extreme(builder: ir.IRBuilder, relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
    """The maximum for ``">"`` and the minimum for ``"<"``. A NaN wins."""
    y_wins = builder.or_(compare(builder, relation, y, x), compare(builder, "!=", y, y))
    return builder.select(y_wins, y, x)
