"""The JAX primitives that a row's update may use, as instructions on working vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad
from llvmlite import ir
from numba.core import cgutils

from jaxops._base.dtypes import is_narrow_float
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.vectors import INT32, compare, constant_like, extreme, is_float

Emitter = Callable[..., ir.Value]


def _llvm(name: str) -> Emitter:
    def emit(builder: ir.IRBuilder, *xs: ir.Value) -> ir.Value:
        return vectors.call_intrinsic(
            builder, f"{name}.{vectors.suffix(xs[0].type)}", xs[0].type, xs
        )

    return emit


def _libm(name: str) -> Emitter:
    """A function of the C library, called on each lane."""

    def emit(builder: ir.IRBuilder, *xs: ir.Value) -> ir.Value:
        result, element = xs[0], xs[0].type.element
        kind = ir.FunctionType(element, [element] * len(xs))
        symbol = name + "f" * (element == vectors.FLOAT32)
        function = cgutils.get_or_insert_function(builder.module, kind, symbol)
        floats = [
            vectors.convert(builder, x, element) for x in xs
        ]  # An exponent may be an integer.
        for lane in map(INT32, range(result.type.count)):
            value = builder.call(function, [builder.extract_element(x, lane) for x in floats])
            result = builder.insert_element(result, value, lane)
        return result

    return emit


def _relation(symbol: str) -> Emitter:
    return lambda builder, x, y: compare(builder, symbol, x, y)


def _add(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.fadd(x, y) if is_float(x) else builder.add(x, y)


def _multiply(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.fmul(x, y) if is_float(x) else builder.mul(x, y)


def _maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return extreme(builder, ">", x, y)


def _minimum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return extreme(builder, "<", x, y)


def _reciprocal(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.fdiv(constant_like(x, 1), x)


def _sign(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """A zero keeps its sign, and a NaN stays."""
    for symbol, sign in ((">", 1), ("<", -1)):
        x = builder.select(
            compare(builder, symbol, x, constant_like(x, 0)), constant_like(x, sign), x
        )
    return x


def _select(builder: ir.IRBuilder, which: ir.Value, *cases: ir.Value) -> ir.Value:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = builder.select(
            compare(builder, ">=", which, constant_like(which, i)), case, result
        )
    return result


def _integer_power(builder: ir.IRBuilder, x: ir.Value, exponent: int) -> ir.Value:
    if exponent < 0:
        return _reciprocal(builder, _integer_power(builder, x, -exponent))
    if exponent < 2:
        return x if exponent else constant_like(x, 1)
    half = _integer_power(builder, _multiply(builder, x, x), exponent // 2)
    return _multiply(builder, half, x) if exponent % 2 else half


def _shift_right(builder: ir.IRBuilder, x: ir.Value, count: ir.Value) -> ir.Value:
    """XLA shifts every bit out where LLVM's result is undefined."""
    fits = builder.icmp_unsigned("<", count, constant_like(count, 32))
    return builder.select(fits, builder.lshr(x, count), constant_like(x, 0))


def _same(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return x


_ON_ANY_DTYPE: dict[Primitive, Emitter] = {
    lax.add_p: _add,
    ad.add_jaxvals_p: _add,
    lax.sub_p: lambda builder, x, y: builder.fsub(x, y) if is_float(x) else builder.sub(x, y),
    lax.mul_p: _multiply,
    lax.square_p: lambda builder, x: _multiply(builder, x, x),
    lax.max_p: _maximum,
    lax.min_p: _minimum,
    lax.clamp_p: lambda builder, low, x, high: _minimum(builder, _maximum(builder, low, x), high),
    lax.sign_p: _sign,
    lax.select_n_p: _select,
    lax.eq_p: _relation("=="),
    lax.ne_p: _relation("!="),
    lax.lt_p: _relation("<"),
    lax.le_p: _relation("<="),
    lax.gt_p: _relation(">"),
    lax.ge_p: _relation(">="),
    lax.and_p: ir.IRBuilder.and_,
    lax.or_p: ir.IRBuilder.or_,
    lax.xor_p: ir.IRBuilder.xor,
    lax.not_p: ir.IRBuilder.not_,
    lax.shift_right_logical_p: _shift_right,
    # Every value is a whole row or one number, so a change of shape moves nothing.
    lax.broadcast_in_dim_p: _same,
    lax.reshape_p: _same,
    lax.squeeze_p: _same,
    lax.stop_gradient_p: _same,
    lax.convert_element_type_p: _same,
}

_NAMED_AS_IN_LIBM = (
    *(lax.pow_p, lax.cbrt_p, lax.exp_p, lax.exp2_p, lax.expm1_p, lax.log_p, lax.log1p_p),
    *(lax.sin_p, lax.cos_p, lax.tan_p, lax.asin_p, lax.acos_p, lax.atan_p, lax.atan2_p),
    *(lax.sinh_p, lax.cosh_p, lax.tanh_p, lax.asinh_p, lax.acosh_p, lax.atanh_p),
    *(lax.erf_p, lax.erfc_p, lax.nextafter_p),
)

_ON_FLOATS: dict[Primitive, Emitter] = {
    lax.div_p: ir.IRBuilder.fdiv,
    lax.neg_p: ir.IRBuilder.fneg,
    lax.abs_p: _llvm("fabs"),
    lax.sqrt_p: _llvm("sqrt"),
    lax.rsqrt_p: lambda builder, x: _reciprocal(builder, _llvm("sqrt")(builder, x)),
    lax.logistic_p: lambda builder, x: _reciprocal(
        builder, builder.fadd(constant_like(x, 1), _libm("exp")(builder, builder.fneg(x)))
    ),
    lax.rem_p: ir.IRBuilder.frem,
    **{primitive: _libm(primitive.name) for primitive in _NAMED_AS_IN_LIBM},
    lax.floor_p: _llvm("floor"),
    lax.ceil_p: _llvm("ceil"),
    lax.is_finite_p: lambda builder, x: compare(
        builder, "<", _llvm("fabs")(builder, x), constant_like(x, math.inf)
    ),
}

# Over a row of floats: how two lanes combine, and what the lanes past its end must hold.
REDUCTIONS: dict[Primitive, tuple[Emitter, float]] = {
    lax.reduce_sum_p: (_add, 0.0),
    lax.reduce_prod_p: (_multiply, 1.0),
    lax.reduce_max_p: (_maximum, -math.inf),
    lax.reduce_min_p: (_minimum, math.inf),
}


def operation_refusal(eqn: Any) -> str | None:
    """Why `emit_operation` cannot take an equation, if so."""
    dtype = eqn.invars[0].aval.dtype if eqn.invars else eqn.outvars[0].aval.dtype
    known = {*_ON_ANY_DTYPE, lax.integer_pow_p}
    if dtype.itemsize == eqn.outvars[0].aval.dtype.itemsize == 4:
        known.add(lax.bitcast_convert_type_p)
    if jnp.issubdtype(dtype, jnp.floating):
        known |= {*_ON_FLOATS, *REDUCTIONS}
    return (
        None
        if eqn.primitive in known
        else f"the kernel does not compute {eqn.primitive} on {dtype}"
    )


def emit_operation(
    builder: ir.IRBuilder,
    primitive: Primitive,
    operands: Sequence[ir.Value],
    dtype: np.dtype,
    exponent: int | None,
    width: ir.Value,
) -> ir.Value:
    """One primitive on vectors of one length, whose result has ``dtype``.

    As in XLA's fusions, 16-bit arithmetic keeps float32's precision. Only a cast rounds.
    """
    if exponent is not None:
        return _integer_power(builder, operands[0], exponent)
    if primitive in REDUCTIONS:
        return _reduce(builder, operands[0], width, *REDUCTIONS[primitive])
    if primitive is lax.bitcast_convert_type_p:
        return builder.bitcast(
            operands[0], vectors.retyped(operands[0], vectors.working_type(dtype))
        )
    result = (_ON_ANY_DTYPE | _ON_FLOATS)[primitive](builder, *operands)
    if primitive is lax.convert_element_type_p and is_narrow_float(dtype):
        return vectors.to_working(builder, vectors.to_memory(builder, result, dtype), dtype)
    return vectors.convert(builder, result, vectors.working_type(dtype))


def _reduce(
    builder: ir.IRBuilder, x: ir.Value, width: ir.Value, combine: Emitter, neutral: float
) -> ir.Value:
    """Combine the halves of the vector until one lane is left, in the same order on any machine."""
    lanes = x.type.count
    x = builder.select(vectors.lanes_below(builder, width, lanes), x, constant_like(x, neutral))
    while x.type.count > 1:
        x = combine(builder, *vectors.halves(builder, x))
    return x
