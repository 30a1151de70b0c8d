"""Elementary functions of working vectors: inline where optimizers lean on them, else from libm."""

import math

import numpy as np
from llvmlite import ir

from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.builder import INT32, builder, loop
from jaxops.lowering.native.runtime.pointers import call_named
from jaxops.lowering.native.runtime.vectors import (
    FLOAT32,
    add,
    bitcast,
    compare,
    constant_like,
    multiply,
    subtract,
)

# Adding this rounds a float32 to an integer, which is then in the low bits.
_ROUNDER = 1.5 * 2**23
# The first part of log(2) has few bits, so that its multiples are exact.
_LOG_2_PARTS = (355 / 512, math.log(2) - 355 / 512)
# Beyond these, exp is zero or infinite in float32.
_LEAST, _MOST = -104.0, 89.0


def from_libm(name: str, *xs: ir.Value) -> ir.Value:
    """A function of the C library, called on each lane. Later operands may be integers."""
    element, lanes = xs[0].type.element, xs[0].type.count
    dtype, symbol = (np.float32, f"{name}f") if element == FLOAT32 else (np.float64, name)
    rooms = [Buffer.scratch(dtype, lanes) for _ in xs]
    for room, x in zip(rooms, xs):
        room.write(0, vectors.convert(x, element), lanes)
    for lane in loop(0, lanes):
        operands = [builder().extract_element(room.read(lane), INT32(0)) for room in rooms]
        rooms[0].write(lane, vectors.spread(call_named(symbol, element, operands), 1))
    return rooms[0].read(0, lanes)


def exp(x: ir.Value) -> ir.Value:
    if x.type.element != FLOAT32:
        return from_libm("exp", x)
    return _scaled(*_reduced(x))


def expm1(x: ir.Value) -> ir.Value:
    if x.type.element != FLOAT32:
        return from_libm("expm1", x)
    rest, low, high = _reduced(x)
    power = multiply(low, high)
    near = add(multiply(power, rest), subtract(power, constant_like(x, 1)))
    # Here the one is lost anyway, and the power alone may overflow.
    result = builder().select(compare(">", x, constant_like(x, 20)), _scaled(rest, low, high), near)
    return builder().select(compare("==", x, constant_like(x, 0)), x, result)


def _scaled(rest: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    return multiply(multiply(add(rest, constant_like(rest, 1)), low), high)


def _reduced(x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """A small ``rest`` and two powers of two, such that ``exp(x) = (1 + rest) * low * high``."""
    emit, rounder = builder(), constant_like(x, _ROUNDER)
    for relation, bound in (("<", constant_like(x, _LEAST)), (">", constant_like(x, _MOST))):
        x = emit.select(compare(relation, x, bound), bound, x)
    shifted = add(multiply(x, constant_like(x, 1 / math.log(2))), rounder)
    doublings = subtract(shifted, rounder)
    for part in _LOG_2_PARTS:
        x = subtract(x, multiply(doublings, constant_like(x, part)))

    # Taylor's series, which is exact to float32 for |x| <= log(2) / 2.
    series = constant_like(x, 1 / math.factorial(8))
    for degree in range(7, 1, -1):
        series = add(multiply(series, x), constant_like(x, 1 / math.factorial(degree)))
    rest = add(x, multiply(multiply(x, x), series))

    exponent = subtract(bitcast(shifted, INT32), bitcast(rounder, INT32))
    half = emit.ashr(exponent, constant_like(exponent, 1))
    return rest, _power_of_two(half), _power_of_two(subtract(exponent, half))


def _power_of_two(exponent: ir.Value) -> ir.Value:
    biased = add(exponent, constant_like(exponent, 127))
    return bitcast(builder().shl(biased, constant_like(biased, 23)), FLOAT32)
