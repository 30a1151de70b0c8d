"""The JAX primitives that a row's update may use, as instructions on working vectors."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad
from llvmlite import ir

from jaxops._base.dtypes import is_narrow_float
from jaxops.lowering.native.runtime import elementary, vectors
from jaxops.lowering.native.runtime.builder import builder
from jaxops.lowering.native.runtime.vectors import (
    add,
    compare,
    constant_like,
    intrinsic,
    maximum,
    minimum,
    multiply,
)

Emitter = Callable[..., ir.Value]


def _instruction(name: str) -> Emitter:
    return lambda *xs: getattr(builder(), name)(*xs)


def _reciprocal(x: ir.Value) -> ir.Value:
    return vectors.divide(constant_like(x, 1), x)


def _logistic(x: ir.Value) -> ir.Value:
    return _reciprocal(add(constant_like(x, 1), elementary.exp(builder().fneg(x))))


def _sign(x: ir.Value) -> ir.Value:
    """A zero keeps its sign, and a NaN stays."""
    for symbol, sign in ((">", 1), ("<", -1)):
        x = builder().select(compare(symbol, x, constant_like(x, 0)), constant_like(x, sign), x)
    return x


def _select(which: ir.Value, *cases: ir.Value) -> ir.Value:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = builder().select(compare(">=", which, constant_like(which, i)), case, result)
    return result


def _integer_power(x: ir.Value, exponent: int) -> ir.Value:
    if exponent < 0:
        return _reciprocal(_integer_power(x, -exponent))
    if exponent < 2:
        return x if exponent else constant_like(x, 1)
    half = _integer_power(multiply(x, x), exponent // 2)
    return multiply(half, x) if exponent % 2 else half


def _shift_right(x: ir.Value, count: ir.Value) -> ir.Value:
    """XLA shifts every bit out where LLVM's result is undefined."""
    fits = builder().icmp_unsigned("<", count, constant_like(count, 32))
    return builder().select(fits, builder().lshr(x, count), constant_like(x, 0))


def _same(x: ir.Value) -> ir.Value:
    return x


_ON_ANY_DTYPE: dict[Primitive, Emitter] = {
    lax.add_p: add,
    ad.add_jaxvals_p: add,
    lax.sub_p: vectors.subtract,
    lax.mul_p: multiply,
    lax.square_p: lambda x: multiply(x, x),
    lax.max_p: maximum,
    lax.min_p: minimum,
    lax.clamp_p: lambda low, x, high: minimum(maximum(low, x), high),
    lax.sign_p: _sign,
    lax.select_n_p: _select,
    lax.eq_p: partial(compare, "=="),
    lax.ne_p: partial(compare, "!="),
    lax.lt_p: partial(compare, "<"),
    lax.le_p: partial(compare, "<="),
    lax.gt_p: partial(compare, ">"),
    lax.ge_p: partial(compare, ">="),
    lax.and_p: _instruction("and_"),
    lax.or_p: _instruction("or_"),
    lax.xor_p: _instruction("xor"),
    lax.not_p: lambda x: builder().xor(x, constant_like(x, -1)),
    lax.shift_right_logical_p: _shift_right,
    # Every value is a whole row or one number, so a change of shape moves nothing.
    lax.broadcast_in_dim_p: _same,
    lax.reshape_p: _same,
    lax.squeeze_p: _same,
    lax.stop_gradient_p: _same,
    lax.convert_element_type_p: _same,
}

_NAMED_AS_IN_LIBM = (
    *(lax.pow_p, lax.cbrt_p, lax.exp2_p, lax.log_p, lax.log1p_p),
    *(lax.sin_p, lax.cos_p, lax.tan_p, lax.asin_p, lax.acos_p, lax.atan_p, lax.atan2_p),
    *(lax.sinh_p, lax.cosh_p, lax.tanh_p, lax.asinh_p, lax.acosh_p, lax.atanh_p),
    *(lax.erf_p, lax.erfc_p, lax.nextafter_p),
)

_ON_FLOATS: dict[Primitive, Emitter] = {
    lax.div_p: vectors.divide,
    lax.neg_p: _instruction("fneg"),
    lax.abs_p: partial(intrinsic, "fabs"),
    lax.sqrt_p: partial(intrinsic, "sqrt"),
    lax.rsqrt_p: lambda x: _reciprocal(intrinsic("sqrt", x)),
    lax.exp_p: elementary.exp,
    lax.expm1_p: elementary.expm1,
    lax.logistic_p: _logistic,
    lax.rem_p: partial(elementary.from_libm, "fmod"),
    **{x: partial(elementary.from_libm, x.name) for x in _NAMED_AS_IN_LIBM},
    lax.floor_p: partial(intrinsic, "floor"),
    lax.ceil_p: partial(intrinsic, "ceil"),
    lax.is_finite_p: lambda x: compare("<", intrinsic("fabs", x), constant_like(x, math.inf)),
}

# Over a row of floats: how two lanes combine, and what the lanes past its end must hold.
REDUCTIONS: dict[Primitive, tuple[Emitter, float]] = {
    lax.reduce_sum_p: (add, 0.0),
    lax.reduce_prod_p: (multiply, 1.0),
    lax.reduce_max_p: (maximum, -math.inf),
    lax.reduce_min_p: (minimum, math.inf),
}


def is_known(primitive: Primitive, operand: np.dtype, result: np.dtype) -> bool:
    """Whether a kernel can compute a primitive, given the dtype of its first operand."""
    if primitive is lax.bitcast_convert_type_p:
        return operand.itemsize == result.itemsize == 4
    if primitive in _ON_FLOATS or primitive in REDUCTIONS:
        return jnp.issubdtype(operand, jnp.floating)
    return primitive in _ON_ANY_DTYPE or primitive is lax.integer_pow_p


def emit_operation(
    primitive: Primitive, operands: Sequence[ir.Value], dtype: np.dtype, exponent: int | None
) -> ir.Value:
    """One elementwise primitive on vectors of one length, whose result has ``dtype``.

    As in XLA's fusions, 16-bit arithmetic keeps float32's precision. Only a cast rounds.
    """
    if exponent is not None:
        return _integer_power(operands[0], exponent)
    if primitive is lax.bitcast_convert_type_p:
        return vectors.bitcast(operands[0], vectors.working_type(dtype))
    result = (_ON_ANY_DTYPE.get(primitive) or _ON_FLOATS[primitive])(*operands)
    if primitive is lax.convert_element_type_p and is_narrow_float(dtype):
        return vectors.to_working(vectors.to_memory(result, dtype), dtype)
    return vectors.convert(result, vectors.working_type(dtype))
