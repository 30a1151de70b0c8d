"""Helpers for the transposes of assignments, whose value broadcasts to the selection."""

import jax
from jax.interpreters import ad

from jaxops._jax.shapes import Shape
from jaxops._jax.sharding import result_type


def zero_for(x: jax.Array, rank: int) -> jax.Array:
    """A zero that broadcasts to any selection of ``x`` with this rank."""
    return ad.zeros_like_aval(result_type(jax.typeof(x), (1,) * rank, x.dtype))  # type: ignore[return-value]


def unbroadcast(ct: jax.Array, shape: Shape) -> jax.Array:
    """The cotangent of a value of ``shape`` that was broadcast to the shape of ``ct``."""
    return ct.sum([axis for axis, n in enumerate(shape) if n != ct.shape[axis]], keepdims=True)
