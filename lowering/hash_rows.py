"""Hashing rows, in one fused reduction."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.dtypes import to_bits
from jaxops._base.row_hash import RowPart, add_pairs, scrambled, sum_pair
from jaxops._base.target import Target
from jaxops.lowering import chunks

# The keys of a longer row would bloat the program, so it computes them as it goes.
_MOST_CONSTANT_KEYS = 2**16


def hash_rows(
    x: jax.Array, start: jax.Array, *, count: int, part: RowPart, target: Target
) -> jax.Array:
    # XLA:CPU would widen narrow floats to slice them, and change the bits of a NaN.
    words = _words(chunks.read(to_bits(x), start, count))
    xp = np if math.prod(x.shape[1:]) <= _MOST_CONSTANT_KEYS else jnp
    first = part.positions(x.shape[1:], xp) * np.uint32(len(words))
    terms = [scrambled(word, first + np.uint32(i)) for i, word in enumerate(words)]  # type: ignore[type-var]
    return jnp.stack(sum_pair(functools.reduce(add_pairs, terms), tuple(range(1, x.ndim))), 1)


def _words(x: jax.Array) -> list[jax.Array]:
    """The first word of each element, then the second, and so on."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return _words(x.real) + _words(x.imag)
    if x.dtype != jnp.bool_:
        x = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return [half.astype(jnp.uint32) for half in ([x, x >> 32] if x.dtype == jnp.uint64 else [x])]
