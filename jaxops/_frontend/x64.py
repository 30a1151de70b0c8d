"""Refusing the 64-bit integers that JAX would wrap to 32 bits while x64 is off."""

import jax
import numpy as np

WIDE_INTEGERS = frozenset({np.dtype("int64"), np.dtype("uint64")})
REMEDY = 'To keep 64 bits, turn x64 on: jax.config.update("jax_enable_x64", True).'


def has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def check_survives_narrowing(
    op: str, name: str, x: object, to: np.dtype | None = None, remedy: str = REMEDY
) -> None:
    """Each 64-bit integer of ``x`` must fit 32 bits, or the integer dtype it is being cast ``to``.

    ``x`` is anything that NumPy can read. That includes a JAX array made while x64 was on.
    """
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype not in WIDE_INTEGERS:
        return
    if has_x64() or isinstance(x, jax.core.Tracer):
        return
    values = np.asarray(x)
    if values.dtype.kind not in "iu" or not values.size:
        return
    narrow = jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("="))
    for extreme in (int(values.min()), int(values.max())):
        if not _fits(extreme, narrow) and (to is None or not _fits(extreme, to)):
            raise ValueError(f"{op}: {name} holds {extreme}, which does not fit {narrow}. {remedy}")


def _fits(number: int, dtype: np.dtype) -> bool:
    info = jax.dtypes.iinfo(dtype)
    return info.min <= number <= info.max
