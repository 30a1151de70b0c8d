"""Stochastic rounding to 16-bit floats, with no random key.

An element's random bits come from its row, its column and a seed, which is a checksum of numbers
that change from step to step. So the same inputs give the same bits. All but `checksum` is written
in the few ``lax`` operations that every kernel has.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.rows import per_row

# 2**32 over the golden ratio. Its multiples spread evenly, so a row's mean is rounded well too.
_GOLDEN = np.uint32(0x9E3779B9).view(np.int32)
_FLOAT32 = jnp.finfo(jnp.float32)
# How much of an array enters the seed of a step.
_SAMPLED_ELEMENTS = 4096


class Places(NamedTuple):
    """The row and the column of each element, as int32 arrays that broadcast against them."""

    row: jax.Array
    column: jax.Array

    @classmethod
    def of(cls, rows: jax.Array, row_shape: tuple[int, ...]) -> "Places":
        columns = lax.iota(jnp.int32, math.prod(row_shape)).reshape(1, *row_shape)
        return cls(per_row(rows, columns.ndim), columns)


def checksum(*arrays: jax.Array) -> jax.Array:
    """An int32 that changes with any element of the real ``arrays``, or with their order."""
    total = jnp.int32(0)
    for x in map(jnp.asarray, arrays):
        total = jnp.sum(checksum_terms(x, _positions(x.shape), total), dtype=jnp.int32)
    return total


def checksum_terms(x: jax.Array, positions: jax.Array, before: jax.Array) -> jax.Array:
    """What elements add to a `checksum`, given their positions and that of the earlier arrays."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        x = lax.bitcast_convert_type(jnp.real(x).astype(jnp.float32), jnp.int32)
    return _scrambled(x.astype(jnp.int32) + positions * _GOLDEN + before)


def sample_count(values: jax.Array) -> int:
    """How many rows of each array enter the seed of a step whose gradient has these rows."""
    return max(_SAMPLED_ELEMENTS // max(math.prod(values.shape[1:]), 1), 1)


def random_bits(seed: jax.Array, places: Places) -> jax.Array:
    """An int32 for each place, whose upper bits are uniform."""
    start = _scrambled(lax.add(lax.mul(places.row, _GOLDEN), seed))
    return lax.add(start, lax.mul(places.column, _GOLDEN))


def seed_for_shard(seed: jax.Array, first_row: ArrayLike, first_column: ArrayLike) -> jax.Array:
    """The seed with which a shard's rows, counted from zero, get the bits of its global rows.

    Shards of one row's columns draw independently.
    """
    return seed + jnp.int32(first_row) * _GOLDEN + _scrambled(jnp.int32(first_column))


def round_array(x: jax.Array, dtype: DTypeLike, seed: jax.Array) -> jax.Array:
    """`round_stochastically` for a whole array."""
    return round_stochastically(x, dtype, random_bits(seed, Places(seed, _positions(x.shape))))


def round_stochastically(x: jax.Array, dtype: DTypeLike, bits: jax.Array) -> jax.Array:
    """One of the two values of ``dtype`` around ``x``, with ``x`` for its mean.

    Its derivative is that of a cast.
    """
    x, info = lax.convert_element_type(x, jnp.float32), jnp.finfo(dtype)
    dropped = _FLOAT32.nmant - info.nmant
    if info.minexp == _FLOAT32.minexp:
        rounded = _drop_bits(x, dropped, bits)
    else:
        # Subnormal numbers are as far apart as the least normal ones, so they are rounded there.
        least = np.float32(info.tiny)
        lift = lax.select(x < 0, lax.full_like(x, -least), lax.full_like(x, least))
        lift = lax.select(lax.abs(x) < least, lift, lax.full_like(x, 0))
        rounded = lax.sub(_drop_bits(lax.add(x, lift), dropped, bits), lift)
    return lax.convert_element_type(lax.select(lax.abs(x) < np.inf, rounded, x), dtype)


def _drop_bits(x: jax.Array, count: int, bits: jax.Array) -> jax.Array:
    """Add random ``bits`` to the last ``count`` of a float32, which may carry, and clear those."""
    old = lax.bitcast_convert_type(x, jnp.int32)
    new = lax.add(old, lax.shift_right_logical(bits, np.int32(32 - count)))
    new = lax.bitwise_and(new, np.int32(-(2**count)))
    # The difference is made of integers, so it is a constant to `jax.grad`.
    return lax.add(x, lax.sub(*(lax.bitcast_convert_type(y, jnp.float32) for y in (new, old))))


def _scrambled(x: jax.Array) -> jax.Array:
    """Each bit of the result depends on every bit of ``x``. The factors are MurmurHash3's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = lax.bitwise_xor(x, lax.shift_right_logical(x, np.int32(shift)))
        x = lax.mul(x, np.uint32(factor).view(np.int32))
    return lax.bitwise_xor(x, lax.shift_right_logical(x, np.int32(16)))


def _positions(shape: tuple[int, ...]) -> jax.Array:
    """The number of each element, which may wrap around."""
    position = jnp.zeros(shape, jnp.int32)
    for axis, size in enumerate(shape):
        position = position * size + lax.broadcasted_iota(jnp.int32, shape, axis)
    return position
