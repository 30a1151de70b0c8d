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
from jax.extend.core import Primitive

from jaxops._base.dtypes import accumulator_dtype
from jaxops._jax import primitives
from jaxops._jax.kinds import named
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS

DTYPES = FLOATS | INTEGERS | {"bool"}


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


# Primitives that the Triton IR lacks, in terms of those that it has.
_EXPANSIONS: dict[Primitive, Callable[..., jax.Array]] = {
    primitives.add_jaxvals_p: lax.add,
    primitives.clamp_p: lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    primitives.integer_pow_p: _integer_pow,
    primitives.is_finite_p: lambda x: abs(x) < jnp.inf,
    primitives.logistic_p: lambda x, **accuracy: 1 / (1 + jnp.exp(-x)),
    primitives.pow_p: lambda x, y: lax.pow(x, y.astype(x.dtype)),
    primitives.sign_p: lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)).astype(x.dtype),
    primitives.square_p: lambda x: x * x,
}
_RESHAPES = named("broadcast_in_dim reshape squeeze")
_REDUCTIONS = named("reduce_sum reduce_max reduce_min")
_FUNCTIONS = named("div exp expm1 log log1p rsqrt sqrt tanh")

# For each primitive that the kernel computes, the dtypes that its first operand may have.
_FIRST_OPERANDS: dict[Primitive, frozenset[str]] = {
    **dict.fromkeys([*_EXPANSIONS, *_REDUCTIONS, *_FUNCTIONS], FLOATS),
    **dict.fromkeys(named("abs neg max min"), FLOATS | {"int32", "int64"}),
    **dict.fromkeys(named("add sub mul eq ne lt le gt ge"), FLOATS | INTEGERS),
    **dict.fromkeys(named("and or xor not select_n"), frozenset({"bool"})),
    **dict.fromkeys([*_RESHAPES, primitives.convert_element_type_p], DTYPES),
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
    if primitive is primitives.select_n_p and len(operands) != 3:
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
    if primitive is primitives.squeeze_p or primitive is primitives.reshape_p:
        return x
    if primitive is primitives.broadcast_in_dim_p:
        is_column = math.prod(params["shape"][1:]) == 1
        return jnp.broadcast_to(x, (height, 1 if is_column else in_row.size))
    # Triton lacks some 16-bit arithmetic, so compute in float32 and round, as XLA does.
    wide = [jnp.asarray(x).astype(accumulator_dtype(x.dtype)) for x in operands]
    if primitive in _REDUCTIONS:
        return _reduce_rows(primitive, wide[0], in_row).astype(x.dtype)
    if primitive is primitives.convert_element_type_p:
        return wide[0].astype(params["new_dtype"])
    dtype = primitive.abstract_eval(*map(jax.typeof, operands), **params)[0].dtype
    return _EXPANSIONS.get(primitive, primitive.bind)(*wide, **params).astype(dtype)


def _reduce_rows(primitive: Primitive, x: jax.Array, in_row: jax.Array) -> jax.Array:
    if x.shape[1] == 1:
        return x
    if primitive is primitives.reduce_sum_p:
        return jnp.where(in_row, x, 0).sum(1)[:, None]
    if primitive is primitives.reduce_max_p:
        return jnp.where(in_row, x, -jnp.inf).max(1)[:, None]
    return jnp.where(in_row, x, jnp.inf).min(1)[:, None]
