"""The steps of an optimizer's row program, as a kernel computes them on tiles.

Inside a kernel every value is a scalar, a tile of whole or partial rows, or a column with one
number for each row, whatever rank the program gave it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, primitives

from jaxops._base.dtypes import accumulator_dtype
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS

DTYPES = FLOATS | INTEGERS | {"bool"}


def _maximum(x: jax.Array, y: jax.Array) -> jax.Array:
    """By selecting, because Pallas's own maximum drops NaN."""
    return jnp.where((x > y) | (x != x), x, y)


def _minimum(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where((x < y) | (x != x), x, y)


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


# Primitives that some route lacks or gets wrong, in terms of those that every route has.
_EXPANSIONS: dict[Primitive, Callable[..., jax.Array]] = {
    primitives.add_jaxvals_p: lax.add,
    lax.clamp_p: lambda low, x, high: _minimum(_maximum(x, low), high),
    lax.integer_pow_p: _integer_pow,
    lax.is_finite_p: lambda x: abs(x) < jnp.inf,
    lax.logistic_p: lambda x, **accuracy: 1 / (1 + jnp.exp(-x)),
    lax.max_p: _maximum,
    lax.min_p: _minimum,
    lax.pow_p: lambda x, y: lax.pow(x, y.astype(x.dtype)),
    lax.sign_p: lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)).astype(x.dtype),
    lax.square_p: lambda x: x * x,
}
_RESHAPES = {lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p}
_REDUCTIONS = {lax.reduce_sum_p, lax.reduce_max_p, lax.reduce_min_p}
_RELATIONS = {lax.eq_p, lax.ne_p, lax.lt_p, lax.le_p, lax.gt_p, lax.ge_p}
_FUNCTIONS = {lax.exp_p, lax.expm1_p, lax.log_p, lax.log1p_p, lax.rsqrt_p, lax.sqrt_p, lax.tanh_p}

# For each primitive that the kernel computes, the dtypes that its first operand may have.
_FIRST_OPERANDS: dict[Primitive, frozenset[str]] = {
    **dict.fromkeys([*_EXPANSIONS, *_REDUCTIONS, *_FUNCTIONS, lax.div_p], FLOATS),
    **dict.fromkeys([lax.abs_p, lax.neg_p, lax.max_p, lax.min_p], FLOATS | {"int32", "int64"}),
    **dict.fromkeys([*_RELATIONS, lax.add_p, lax.sub_p, lax.mul_p], FLOATS | INTEGERS),
    **dict.fromkeys([lax.and_p, lax.or_p, lax.xor_p, lax.not_p], frozenset({"bool"})),
    **dict.fromkeys([*_RESHAPES, lax.convert_element_type_p], DTYPES),
    lax.select_n_p: frozenset({"bool"}),
}


def step_refusal(
    primitive: Primitive, operands: tuple[jax.Array, ...], result: jax.Array, row: tuple[int, ...]
) -> str | None:
    """Why `apply` cannot take a step of the program for a table whose rows have shape ``row``."""
    first = operands[0].dtype.name
    if first not in _FIRST_OPERANDS.get(primitive, ()):
        return f"the kernel does not compute {primitive} of {first}"
    if result.dtype.name not in DTYPES:
        return f"the kernel does not handle {result.dtype}"
    if primitive is lax.select_n_p and len(operands) != 3:
        return "the kernel selects only between two values"
    if primitive in _REDUCTIONS and math.prod(result.shape[1:]) != 1:
        return "the kernel reduces only whole rows"
    if first in FLOATS and result.dtype.name in INTEGERS:
        return "the kernel does not round floats to integers"
    return shape_refusal(result, row)


def shape_refusal(x: jax.Array, row: tuple[int, ...]) -> str | None:
    if x.shape[1:] == row or math.prod(x.shape[1:]) == 1:
        return None
    return "the update has a value that is neither a whole row nor one number for each row"


def apply(
    in_row: jax.Array, height: int, primitive: Primitive, *operands: jax.Array, **params: Any
) -> jax.Array:
    """One step, on a tile of ``height`` rows. ``in_row`` says which columns are not padding."""
    x = jnp.asarray(operands[0])
    if primitive is lax.squeeze_p or primitive is lax.reshape_p:
        return x
    if primitive is lax.broadcast_in_dim_p:
        is_column = math.prod(params["shape"][1:]) == 1
        return jnp.broadcast_to(x, (height, 1 if is_column else in_row.size))
    # Triton lacks some 16-bit arithmetic, so compute in float32 and round, as XLA does.
    wide = [jnp.asarray(x).astype(accumulator_dtype(x.dtype)) for x in operands]
    if primitive in _REDUCTIONS:
        return _reduce_rows(primitive, wide[0], in_row).astype(x.dtype)
    if primitive is lax.convert_element_type_p:
        return wide[0].astype(params["new_dtype"])
    dtype = primitive.abstract_eval(*map(jax.typeof, operands), **params)[0].dtype
    return _EXPANSIONS.get(primitive, primitive.bind)(*wide, **params).astype(dtype)


def _reduce_rows(primitive: Primitive, x: jax.Array, in_row: jax.Array) -> jax.Array:
    if x.shape[1] == 1:
        return x
    if primitive is lax.reduce_sum_p:
        return jnp.where(in_row, x, 0).sum(1)[:, None]
    has_nan = (in_row & (x != x)).astype(jnp.int32).max(1) > 0
    if primitive is lax.reduce_max_p:
        extreme = jnp.where(in_row, x, -jnp.inf).max(1)
    else:
        extreme = jnp.where(in_row, x, jnp.inf).min(1)
    return jnp.where(has_nan, jnp.nan, extreme)[:, None]
