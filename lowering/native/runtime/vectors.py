"""Emitting LLVM instructions on vectors: reshaping, converting and comparing them.

A vector has a power of two of lanes, which LLVM splits into the registers of the machine. In memory
form it holds float32 or float64, or the bits of any other dtype as integers. In working form it is
float32, float64, int32 or one-bit integers: the 16-bit floats are worked on as float32.
"""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxops.lowering.native.runtime.builder import BIT, INT32, builder
from jaxops.lowering.native.runtime.pointers import call_named

FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()


def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


def constant(element: ir.Type, value: float, lanes: int) -> ir.Value:
    return _repeated(element(value), lanes)


@functools.lru_cache(maxsize=1024)
def _repeated(scalar: ir.Constant, lanes: int) -> ir.Value:
    """A constant remembers its text, which is slow to make."""
    return ir.Constant(ir.VectorType(scalar.type, lanes), [scalar] * lanes)


def constant_like(x: ir.Value, value: float) -> ir.Value:
    return constant(x.type.element, value, x.type.count)


def numbers(values: Iterable[int]) -> ir.Value:
    return _numbers(*values)


@functools.cache
def _numbers(*values: int) -> ir.Value:
    return ir.Constant(ir.VectorType(INT32, len(values)), [INT32(x) for x in values])


def resized(x: ir.Value, count: int, lanes: int, fill: float = 0) -> ir.Value:
    """A vector of ``lanes``: the first ``count`` of ``x``, and then ``fill``."""
    if x.type.count == count == lanes:
        return x
    picks = numbers(i if i < count else x.type.count for i in range(lanes))
    return builder().shuffle_vector(x, constant_like(x, fill), picks)


def halves(x: ir.Value) -> list[ir.Value]:
    lanes = x.type.count // 2
    return [builder().shuffle_vector(x, x, numbers(range(i, i + lanes))) for i in (0, lanes)]


def retyped(x: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, x.type.count)


def bitcast(x: ir.Value, element: ir.Type) -> ir.Value:
    return builder().bitcast(x, retyped(x, element))


def spread(x: ir.Value, lanes: int) -> ir.Value:
    """A scalar, or a vector of one lane, in every lane. A longer vector stays as it is."""
    if not isinstance(x.type, ir.VectorType):
        x = builder().insert_element(constant(x.type, 0, 1), x, INT32(0))
    return builder().shuffle_vector(x, x, numbers([0] * lanes)) if x.type.count < lanes else x


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def intrinsic(name: str, x: ir.Value) -> ir.Value:
    """``llvm.<name>`` of each lane."""
    return call_named(f"llvm.{name}.{_suffix(x.type)}", x.type, [x])


def memory_type(dtype: np.dtype) -> ir.Type:
    if dtype == np.float32 or dtype == np.float64:
        return working_type(dtype)
    return ir.IntType(8 * dtype.itemsize)


def working_type(dtype: np.dtype) -> ir.Type:
    return {np.bool_: BIT, np.int32: INT32, np.float64: FLOAT64}.get(dtype.type, FLOAT32)


def _from_float16(bits: ir.Value) -> ir.Value:
    """One lane is widened as a scalar, because LLVM 20 aborts on ``<1 x half>`` for arm64."""
    emit, half = builder(), ir.HalfType()
    if bits.type.count > 1:
        return emit.fpext(bitcast(bits, half), retyped(bits, FLOAT32))
    return spread(emit.fpext(emit.bitcast(emit.extract_element(bits, INT32(0)), half), FLOAT32), 1)


def to_working(x: ir.Value, dtype: np.dtype) -> ir.Value:
    if dtype == np.bool_:
        return builder().trunc(x, retyped(x, BIT))
    if dtype == np.float16:
        return _from_float16(x)
    if dtype == jnp.bfloat16:  # the upper half of a float32
        bits = builder().zext(x, retyped(x, INT32))
        return bitcast(builder().shl(bits, constant_like(bits, 16)), FLOAT32)
    return x


def to_memory(x: ir.Value, dtype: np.dtype) -> ir.Value:
    """A working vector in the memory form of ``dtype``, rounded to nearest, ties to even."""
    emit, result = builder(), retyped(x, memory_type(dtype))
    x = convert(x, working_type(dtype))
    if dtype == np.bool_:
        return emit.zext(x, result)
    if dtype == np.float16:
        return emit.bitcast(emit.fptrunc(x, retyped(x, ir.HalfType())), result)
    if dtype != jnp.bfloat16:
        return x
    bits = bitcast(x, INT32)
    is_odd = emit.and_(emit.lshr(bits, constant_like(bits, 16)), constant_like(bits, 1))
    rounded = emit.add(emit.add(bits, constant_like(bits, 0x7FFF)), is_odd)
    # Rounding could carry a NaN's payload over into its sign.
    rounded = emit.select(compare("!=", x, x), constant_like(bits, 0x7FC00000), rounded)
    return emit.trunc(emit.lshr(rounded, constant_like(bits, 16)), result)


def is_float(x: ir.Value) -> bool:
    return x.type.element in (FLOAT32, FLOAT64)


def convert(x: ir.Value, element: ir.Type) -> ir.Value:
    """A working vector in another working type, by XLA's rules."""
    source, result = x.type.element, retyped(x, element)
    if source == element:
        return x
    if element == BIT:
        return compare("!=", x, constant_like(x, 0))
    if source == BIT:
        return builder().select(x, *(constant(element, n, x.type.count) for n in (1, 0)))
    if isinstance(source, ir.IntType):
        return builder().sitofp(x, result)
    if element == INT32:
        return call_named(f"llvm.fptosi.sat.{_suffix(result)}.{_suffix(x.type)}", result, [x])
    return builder().fpext(x, result) if element == FLOAT64 else builder().fptrunc(x, result)


def compare(relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
    """Only ``"!="`` holds for a NaN."""
    emit = builder()
    if is_float(x):
        return (emit.fcmp_unordered if relation == "!=" else emit.fcmp_ordered)(relation, x, y)
    return (emit.icmp_unsigned if x.type.element == BIT else emit.icmp_signed)(relation, x, y)


def _extreme(relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
    y_wins = compare(relation, y, x)
    if is_float(y):
        y_wins = builder().or_(y_wins, compare("!=", y, y))
    return builder().select(y_wins, y, x)


def maximum(x: ir.Value, y: ir.Value) -> ir.Value:
    """A NaN wins."""
    return _extreme(">", x, y)


def minimum(x: ir.Value, y: ir.Value) -> ir.Value:
    """A NaN wins."""
    return _extreme("<", x, y)


def add(x: ir.Value, y: ir.Value) -> ir.Value:
    return builder().fadd(x, y) if is_float(x) else builder().add(x, y)


def subtract(x: ir.Value, y: ir.Value) -> ir.Value:
    return builder().fsub(x, y) if is_float(x) else builder().sub(x, y)


def multiply(x: ir.Value, y: ir.Value) -> ir.Value:
    return builder().fmul(x, y) if is_float(x) else builder().mul(x, y)


def multiply_add(x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """``x * y + z`` of floats, in one instruction and one rounding if the processor has that."""
    return call_named(f"llvm.fmuladd.{_suffix(x.type)}", x.type, [x, y, z])


def divide(x: ir.Value, y: ir.Value) -> ir.Value:
    """Of floats."""
    return builder().fdiv(x, y)
