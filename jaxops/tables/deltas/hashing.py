"""The 64-bit hash of a row. Stored fingerprints and deltas depend on it, so it must never change.

A row is a list of words: the bits of each element, in pieces of at most 32, the lowest first. Each
word is scrambled with three odd keys that belong to its position, and the hash is the sums after
the second and the third round, modulo 2^32. So:

- each round is a bijection, and a change to one word always changes both sums;
- the hashes of the parts of a row add up, however it is split among devices;
- only 32-bit arithmetic is needed.

The digest of an array is the sum of its rows' hashes, each times odd keys that belong to the row.
"""

import functools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.dtypes import to_bits

# An array of uint32. The host and the device share the arithmetic.
Words = TypeVar("Words", np.ndarray, jax.Array)
Pair = tuple[jax.Array, jax.Array]

# The keys of a longer row would bloat the program, so it computes them as it goes.
_MOST_CONSTANT_KEYS = 2**16


def is_packed(dtype: np.dtype) -> bool:
    """Whether a device keeps several elements in a byte."""
    is_number = dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.number)
    return is_number and jax.dtypes.itemsize_bits(dtype) < 8


def host_words(rows: np.ndarray) -> np.ndarray:
    """A matrix of unsigned integers, with the words of each row."""
    matrix = np.ascontiguousarray(rows).reshape(len(rows), math.prod(rows.shape[1:]))
    words = matrix.view(f"u{math.gcd(rows.itemsize, 4)}")
    if is_packed(rows.dtype):  # NumPy gives each a whole byte, whose other bits may be anything.
        return words & np.uint8(2 ** jax.dtypes.itemsize_bits(rows.dtype) - 1)
    return words


def hash_on_host(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of all the rows of an array, of shape ``(height, 2)``, and its digest."""
    words = host_words(rows).astype(np.uint32)
    keys = _keys(np.arange(words.shape[1], dtype=np.uint32), 3)
    hashes = np.stack([x.sum(1, np.uint32) for x in _scrambled(words, keys)], 1)
    row_keys = np.stack(_keys(np.arange(len(rows), dtype=np.uint32), 2), 1)
    return hashes, (hashes * row_keys).sum(0, np.uint32)


def device_hasher(shard: jax.Array | np.ndarray) -> jax.stages.Wrapped:
    """`_hash_chunk`, jitted. XLA:CPU uses half of an AVX-512 register, which suits short rows."""
    return _hash_long_rows if math.prod(shard.shape[1:]) > 16 else _hash_short_rows


def _hash_chunk(
    shard: jax.Array | np.ndarray,
    where: np.ndarray,
    count: int,
    row_shape: tuple[int, ...],
    corner: tuple[int, ...],
) -> Pair:
    """What some rows of a shard add to the hashes and to the digest of the whole array.

    Args:
        shard: A box of the array.
        where: uint32. The first row to read, its number in the whole array, and how many of the
            rows the digest has already.
        count: How many rows to read.
        row_shape: That of the whole array.
        corner: Where in a whole row the shard's part starts.
    """
    start, first_row, seen = where
    # XLA:CPU would widen narrow floats to slice them, and change the bits of a NaN.
    words = _device_words(lax.dynamic_slice_in_dim(to_bits(jnp.asarray(shard)), start, count))
    xp = np if math.prod(shard.shape[1:]) <= _MOST_CONSTANT_KEYS else jnp
    element, *indices = xp.indices((1, *shard.shape[1:]), np.uint32, sparse=True)
    for index, size, offset in zip(indices, row_shape, corner):
        element = element * np.uint32(size) + index + np.uint32(offset)
    first_word = element * np.uint32(len(words))
    terms = [_scrambled(x, _keys(first_word + np.uint32(i), 3)) for i, x in enumerate(words)]
    hashes = _sum(functools.reduce(_add, terms), tuple(range(1, shard.ndim)))

    row = lax.iota(jnp.uint32, count)
    low, high = (jnp.where(row >= seen, key, 0) for key in _keys(first_row + row, 2))
    digest = _sum((hashes[0] * low, hashes[1] * high), (0,))
    return jnp.stack(hashes, 1), jnp.stack(digest)


_jit = functools.partial(jax.jit, _hash_chunk, static_argnums=(2, 3, 4))
_hash_short_rows = _jit()
_hash_long_rows = _jit(compiler_options={"xla_cpu_prefer_vector_width": 512})


def _device_words(x: jax.Array) -> list[jax.Array]:
    """The first word of each element, then the second, and so on."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return _device_words(x.real) + _device_words(x.imag)
    if x.dtype != jnp.bool_:
        x = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return [part.astype(jnp.uint32) for part in ([x, x >> 32] if x.dtype == jnp.uint64 else [x])]


def _keys(position: Words, count: int) -> list[Words]:
    """Odd numbers that look random, from the last step of MurmurHash3."""
    keys = []
    for number in range(1, count + 1):
        key = position * np.uint32(count) + np.uint32(number)
        key = (key ^ key >> 16) * np.uint32(0x85EBCA6B)
        key = (key ^ key >> 13) * np.uint32(0xC2B2AE35)
        keys.append(key ^ key >> 16 | np.uint32(1))
    return keys


def _scrambled(word: Words, keys: list[Words]) -> tuple[Words, Words]:
    # A product keeps a flip of the top bit as it is. With equal shifts, so would all three rounds.
    first = (word ^ word >> 17) * keys[0]
    second = (first ^ first >> 16) * keys[1]
    return second, (second ^ second >> 15) * keys[2]


def _add(x: Pair, y: Pair) -> Pair:
    return x[0] + y[0], x[1] + y[1]


def _sum(pair: Pair, axes: tuple[int, ...]) -> Pair:
    """One reduction of both. XLA:CPU would write out the operand of a reduction of one array."""
    return lax.reduce(pair, (np.uint32(0), np.uint32(0)), _add, axes) if axes else pair
