"""Hashing ids of any size or kind to the rows of a table.

Checkpoints depend on these rows, so the function must never change.
"""

from typing import SupportsIndex, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxops._base.checks import MAX_HEIGHT, check_integer
from jaxops._frontend.arguments import as_array, as_int, is_on_device
from jaxops._frontend.raw_ids import HostIds, PlainIds, digest
from jaxops.tables.ids.batch import Batch
from jaxops.tensor.dense_tensor import DenseTensor, tensor_like

# An array of uint32. The host and the device share the arithmetic.
Words = TypeVar("Words", np.ndarray, jax.Array)


@overload
def hash_ids(  # type: ignore[overload-overlap]
    ids: DenseTensor, height: SupportsIndex, *, where: ArrayLike | None = None
) -> DenseTensor: ...
@overload
def hash_ids(  # type: ignore[overload-overlap]
    ids: jax.Array, height: SupportsIndex, *, where: ArrayLike | None = None
) -> jax.Array: ...
@overload
def hash_ids(
    ids: HostIds, height: SupportsIndex, *, where: ArrayLike | None = None
) -> np.ndarray: ...
def hash_ids(
    ids: DenseTensor | jax.Array | HostIds, height: SupportsIndex, *, where: ArrayLike | None = None
) -> DenseTensor | jax.Array | np.ndarray:
    """Spread ids over the rows of a table, in the same way on every platform and in every release.

    An id's row depends on its value, and not on its dtype, on x64 or on ``jit``. But without x64,
    ``jit`` and ``jnp.asarray`` cut an int64 to 32 bits, so hash such ids before they reach either.

    The row is ``murmur3(key) % height``, where ``murmur3`` is the unsigned MurmurHash3_x86_32 with
    seed 0, and ``key`` is eight bytes:

    - For an integer from ``-2**63`` to ``2**64 - 1``, its low 64 bits in little-endian order. So
      the same bits give the same row as int64 and as uint64.
    - For bytes, their BLAKE2b digest of size 8, and for a string that of its UTF-8. So ``"7"`` and
      ``7`` are different ids.
    - For any other integer, the key of its decimal string.

    Args:
        ids: Integers, strings or bytes, in any container that a `Vocabulary` takes. A negative
            integer is an id like any other, and so is the padding of a `DenseTensor`.
        height: The number of rows, from 1 to ``2**31 - 1``.
        where: Booleans that broadcast to the shape of ``ids``, and are False at padding and at
            missing ids. Those places get -1.

    Returns:
        int32 rows in ``[0, height)``, with the shape of ``ids``. They are a JAX array for a JAX
        array, a `DenseTensor` with the same LoD for one of those, and otherwise a NumPy array, made
        without touching a device.

    Raises:
        TypeError: If an id is a float, a bool, missing or of another kind, or ``height`` is not a
            static integer.
        ValueError: If ``height`` is out of range.

    Example:
        >>> jaxops.hash_ids([7, 2**32 + 7, "seven"], 1000)
        array([267, 470, 778], dtype=int32)
        >>> jax.jit(lambda ids: jaxops.hash_ids(ids, 1000))(jnp.array([7]))
        Array([267], dtype=int32)
    """
    rows = as_int("hash_ids", "height", height)
    if isinstance(rows, int) and not 1 <= rows <= MAX_HEIGHT:
        raise ValueError(f"hash_ids: height must be from 1 to 2**31 - 1, got {rows}")
    if isinstance(ids, DenseTensor):
        if not isinstance(ids.holder, np.ndarray):
            return tensor_like(ids, _hash_on_device(ids.to_array(), rows, where), ids.lod)
    elif is_on_device(ids):
        array = ids if isinstance(ids, jax.Array) else as_array("hash_ids", "ids", ids)
        return _hash_on_device(array, rows, where)
    return _hash_on_host(ids, rows, where)


def _hash_on_device(ids: jax.Array, height: int, where: ArrayLike | None) -> jax.Array:
    check_integer("hash_ids", "ids", ids)
    if jax.dtypes.canonicalize_dtype(ids.dtype) != ids.dtype:
        # It was made while x64 was on, and any JAX operation would now cut it to 32 bits.
        return jnp.asarray(_hash_on_host(ids, height, where))
    rows = _rows_on_device(ids, jnp.asarray(height, jnp.uint32))
    if where is None:
        return rows
    if (mask := as_array("hash_ids", "where", where)).dtype != bool:
        raise TypeError(f"hash_ids: where must be booleans, got {mask.dtype}")
    return jnp.where(jnp.broadcast_to(mask, rows.shape), rows, -1)


@jax.jit
def _rows_on_device(ids: jax.Array, height: jax.Array) -> jax.Array:
    low = ids.astype(jnp.uint32)
    if ids.dtype.itemsize == 8:
        high = (ids >> 32).astype(jnp.uint32)
    else:
        high = jnp.where(ids < 0, np.uint32(0xFFFFFFFF), np.uint32(0))
    return (_murmur3(low, high) % height).astype(jnp.int32)


def _hash_on_host(ids: object, height: int, where: ArrayLike | None) -> np.ndarray | DenseTensor:
    batch = Batch("hash_ids", ids, where, reads_past_lod=True)
    keys = _keys(batch.ids)
    hashes = _murmur3(keys.astype(np.uint32), (keys >> 32).astype(np.uint32))
    return batch.shaped((hashes % np.uint32(height)).astype(np.int32))


def _keys(ids: PlainIds) -> np.ndarray:
    if isinstance(ids, np.ndarray):
        return ids.astype(np.uint64)
    return np.fromiter(map(_key, ids), np.uint64, len(ids))


def _key(item: int | str | bytes) -> int:
    """The eight bytes that stand for one id, as an unsigned integer."""
    if isinstance(item, int):
        return item % 2**64 if -(2**63) <= item < 2**64 else digest(str(item))
    return digest(item)


def _murmur3(low: Words, high: Words) -> Words:
    """MurmurHash3_x86_32 of two words, with seed 0."""
    u32 = np.uint32
    state = low & u32(0)
    for word in (low, high):
        state = state ^ _rotated(word * u32(0xCC9E2D51), 15) * u32(0x1B873593)
        state = _rotated(state, 13) * u32(5) + u32(0xE6546B64)
    state = state ^ u32(8)  # the length in bytes
    state = (state ^ state >> 16) * u32(0x85EBCA6B)
    state = (state ^ state >> 13) * u32(0xC2B2AE35)
    return state ^ state >> 16


def _rotated(x: Words, bits: int) -> Words:
    return x << bits | x >> (32 - bits)
