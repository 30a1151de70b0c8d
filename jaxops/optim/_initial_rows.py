"""Drawing the initial vector of an id from an initializer, with the id's tag as the random key.

The vector therefore depends on no step count, batch or device, and a resumed run draws the same
vector. The keys use a small PRNG that hashes a counter, because on a CPU JAX's default PRNG would
take longer than the training step.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.dtypes import accumulator_dtype

Initializer: TypeAlias = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]

_GOLDEN = np.uint32(0x9E3779B9)


def draw_rows(
    name: str, initializer: Initializer, seed: int, tags: jax.Array, table: jax.Array
) -> jax.Array:
    """Draw a new row for ``table`` from each of ``tags``. ``name`` is for error messages."""
    shape = (1, *table.shape[1:])

    def draw(tag: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(tag ^ np.uint32(seed), impl=_GENERATOR)
        row = jnp.asarray(initializer(key, shape, accumulator_dtype(table.dtype)))
        if row.shape != shape:
            raise ValueError(
                f"with_owners: the initializer of {name} must return the shape that it is asked "
                f"for, {shape}, got {row.shape}"
            )
        return row[0].astype(table.dtype)

    return jax.vmap(draw)(tags)


def _mixed(x: jax.Array) -> jax.Array:
    """The last step of MurmurHash3."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _words(key: jax.Array, counters: jax.Array) -> jax.Array:
    return _mixed(_mixed(counters * _GOLDEN + key[0]) ^ key[1])


def _random_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    counters = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    bits = _words(key, counters).astype(f"uint{bit_width}")
    return bits << 32 | _words(key, ~counters).astype(bits.dtype) if bit_width == 64 else bits


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _random_bits(~key, 32, (*shape, 2))


def _fold_in(key: jax.Array, data: jax.Array | int) -> jax.Array:
    return _random_bits(_mixed(key + jnp.asarray(data, np.uint32)), 32, (2,))


_GENERATOR = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.full(2, seed, np.uint32),
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="jaxops_row",
    tag="row",
)
