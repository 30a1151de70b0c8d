"""Small facts about dtypes that every layer needs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops._jax.versions import CPU_WIDENS_BFLOAT16_SCATTER


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of ``dtype`` are summed: float32 for the narrower floats."""
    dtype = np.dtype(dtype)
    return np.dtype("float32") if is_narrow_float(dtype) else dtype


def integer_sum_dtype(dtype: DTypeLike, *, signed: bool = False) -> np.dtype:
    """The widest integers that JAX has, if ``dtype`` is narrower ones, as for ``jnp.sum``."""
    dtype = np.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.integer):
        return dtype
    is_signed = signed or jnp.issubdtype(dtype, jnp.signedinteger)
    widest = jax.dtypes.canonicalize_dtype(np.int64 if is_signed else np.uint64)
    return widest if widest.itemsize > dtype.itemsize else dtype


def is_narrow_float(dtype: DTypeLike) -> bool:
    """Whether ``dtype`` is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4


def cpu_widens_writes(dtype: DTypeLike) -> bool:
    """Whether XLA:CPU converts a whole array of ``dtype`` to float32 to write to a part of it."""
    if dtype == jnp.bfloat16:
        return CPU_WIDENS_BFLOAT16_SCATTER
    return is_narrow_float(dtype) and dtype != jnp.float16


def past_end_value(dtype: DTypeLike) -> np.ndarray:
    """What an index past the end reads: NaN, or zero if ``dtype`` has no NaN."""
    return np.array(np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0, dtype)


def to_bits(x: jax.Array) -> jax.Array:
    """Narrow floats as unsigned integers, which XLA:CPU moves without widening the whole array."""
    if not is_narrow_float(x.dtype):
        return x
    return lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}")


def from_bits(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The inverse of `to_bits`."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def saturate_to_int32(ids: jax.Array) -> jax.Array:
    """Integers as int32. One that does not fit becomes the nearest that does; it never wraps."""
    info, limit = jnp.iinfo(ids.dtype), jnp.iinfo(jnp.int32)
    if info.max > limit.max:
        ids = jnp.clip(ids, max(info.min, limit.min), np.array(limit.max, ids.dtype))
    return ids.astype(jnp.int32)
