"""The hashes of an array's rows, and its digest, on the host and on a device.

The *digest* is a hash of the whole array: the sum of the rows' hashes, each multiplied by odd keys
that depend on the row's index. Stored fingerprints and deltas depend on it, so it must never
change.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.row_hash import Pair, RowPart, odd_keys, scrambled, sum_pair
from jaxops.primitives.hash_rows import hash_rows_p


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
    halves = scrambled(words, np.arange(words.shape[1], dtype=np.uint32))
    hashes = np.stack([x.sum(1, np.uint32) for x in halves], 1)
    row_keys = np.stack(odd_keys(np.arange(len(rows), dtype=np.uint32), 2), 1)
    return hashes, (hashes * row_keys).sum(0, np.uint32)


# By default, XLA:CPU uses only half of each AVX-512 register.
@functools.partial(
    jax.jit, static_argnums=(2, 3), compiler_options={"xla_cpu_prefer_vector_width": 512}
)
def hash_on_device(
    shard: jax.Array | np.ndarray, where: np.ndarray, count: int, part: RowPart
) -> Pair:
    """The contribution of some rows of a shard to the row hashes and to the array's digest.

    Args:
        shard: A rectangular block of the array.
        where: Three uint32: the first row to read, that row's index in the whole array, and how
            many of the rows to leave out of the digest because the previous chunk included them.
        count: How many rows to read.
        part: Which columns the shard has.
    """
    start, first_row, seen = where
    hashes = hash_rows_p(shard, start.astype(jnp.int32), count=count, part=part)
    row = lax.iota(jnp.uint32, count)
    low, high = (jnp.where(row >= seen, key, 0) for key in odd_keys(first_row + row, 2))
    return hashes, jnp.stack(sum_pair((hashes[:, 0] * low, hashes[:, 1] * high), (0,)))
