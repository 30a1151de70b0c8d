"""Hashing, reading and writing the rows of an array of any sharding, in little memory.

Each shard is worked on by its own device, a chunk at a time, so nothing is gathered and no program
depends on how many rows changed. The functions here take what `as_rows` gives.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.dtypes import cpu_widens_writes, from_bits, to_bits
from jaxops._base.row_hash import RowPart
from jaxops.tables.deltas.hashing import hash_on_device, hash_on_host, host_words, is_packed

Array = jax.Array | np.ndarray

_MOST_SMALL_ELEMENTS = 2**16
# The most bytes that one call hashes on a device, and transfers between the host and a device.
_HASHED_BYTES, _MOVED_BYTES = 2**24, 2**21
_MOST_HASHED_ROWS = 2**16


class Shard(NamedTuple):
    """One device's block of an array: consecutive rows, restricted to ``columns``."""

    data: jax.Array
    first_row: int
    columns: tuple[slice, ...]

    def part_of(self, whole: jax.Array) -> RowPart:
        return RowPart(whole.shape[1:], tuple(axis.start or 0 for axis in self.columns))


class Hashed(NamedTuple):
    """Consecutive rows' hashes, of shape ``(count, 2)``, and what they add to the digest."""

    first_row: int
    hashes: np.ndarray
    digest: np.ndarray


@contextlib.contextmanager
def on_single_devices() -> Iterator[None]:
    """The context that this module needs: no active mesh, and x64 on so nothing is truncated."""
    with jax.set_mesh(None), jax.enable_x64(True):
        yield


def as_rows(x: Array) -> Array:
    """``x`` with at least one axis, and copied to the host if it is better handled there.

    That applies in three cases. NumPy handles a small array without compiling anything. XLA:CPU
    would unpack a whole array of 4-bit elements for each chunk. And a device cannot compute on an
    array that is offloaded to host memory.
    """
    if isinstance(x, jax.Array) and (_is_small(x) or is_packed(x.dtype) or _is_offloaded(x)):
        x = np.array(x)  # A view would keep the array from being donated.
    return x if x.ndim else x.reshape(1)


def hash_rows(x: Array) -> Iterator[Hashed]:
    """Each row's hash, once, in no particular order."""
    if isinstance(x, np.ndarray) and _is_small(x):
        yield Hashed(0, *hash_on_host(x))
        return
    # Dispatch a few chunks ahead, so that the devices are busy while the caller reads a result.
    ahead = 2 * len(x.devices()) if isinstance(x, jax.Array) else 2
    pending: collections.deque[_Launched] = collections.deque()
    for launched in _launch_on_shards(x) if isinstance(x, jax.Array) else _launch_from_host(x):
        pending.append(launched)
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (launched.result() for launched in pending)


def read_rows(x: Array, rows: np.ndarray, out: np.ndarray) -> None:
    """``out[...] = x[rows]``, for ascending rows."""
    if isinstance(x, np.ndarray):
        size = _moved_rows(x)
        for start in range(0, len(rows), size):
            out[start : start + size] = x[rows[start : start + size]]
        return
    for shard in _shards(x, replicas=False):
        for slots, local_rows in _batches(shard, rows):
            values = np.asarray(_gather(shard.data, local_rows)).view(x.dtype)
            out[slots, *shard.columns] = values[: slots.stop - slots.start]


def with_rows(x: Array, height: int, rows: np.ndarray, values: np.ndarray, donate: bool) -> Array:
    """``x`` cut or grown to ``height``, with ``values`` in the ascending ``rows``.

    The rows must include all that are new.
    """
    shape = (height, *x.shape[1:])
    if isinstance(x, np.ndarray):
        copy = np.empty(shape, x.dtype)
        copy[: len(x)] = x[:height]
        copy[rows] = values
        return copy

    written = []
    for shard in _writable_shards(x, shape, donate):
        bits = shard.data
        for slots, local_rows in _batches(shard, rows):
            batch = np.zeros((len(local_rows), *bits.shape[1:]), x.dtype)
            batch[: slots.stop - slots.start] = values[slots, *shard.columns]
            bits = _scatter(bits, local_rows, batch.view(bits.dtype)).block_until_ready()
        written.append(bits if bits.dtype == x.dtype else _from_bits(bits, x.dtype))
    if not x.committed:
        return written[0]
    return jax.make_array_from_single_device_arrays(shape, x.sharding, written)


def _is_small(x: Array) -> bool:
    return x.size <= _MOST_SMALL_ELEMENTS


def _is_offloaded(x: jax.Array) -> bool:
    return x.sharding.memory_kind != next(iter(x.devices())).default_memory().kind


def _row_bytes(x: Array) -> int:
    return max(1, math.prod(x.shape[1:]) * x.dtype.itemsize)


def _moved_rows(x: Array) -> int:
    return max(1, min(len(x), _MOVED_BYTES // _row_bytes(x), _MOST_HASHED_ROWS))


def _shards(x: jax.Array, *, replicas: bool) -> list[Shard]:
    return [
        Shard(shard.data, shard.index[0].start or 0, shard.index[1:])
        for shard in x.addressable_shards
        if replicas or shard.replica_id == 0
    ]


class _Launched(NamedTuple):
    """The hashing of a chunk, by each device that has a part of its rows."""

    first_row: int
    seen: int
    parts: list[tuple[jax.Array, jax.Array]]

    def result(self) -> Hashed:
        hashes, digest = (functools.reduce(np.add, map(np.asarray, x)) for x in zip(*self.parts))
        return Hashed(self.first_row + self.seen, hashes[self.seen :], digest)


def _chunks(height: int, most: int) -> tuple[int, list[tuple[int, int]]]:
    """A size for all chunks, and for each its start and how far it overlaps the one before."""
    count = max(1, min(height, most))
    starts = range(0, height, count)
    return count, [(min(x, height - count), max(0, x + count - height)) for x in starts]


def _launch_on_shards(x: jax.Array) -> Iterator[_Launched]:
    bands = collections.defaultdict(list)
    for shard in (shards := _shards(x, replicas=False)):
        bands[shard.first_row].append(shard)
    most = min(_HASHED_BYTES // _row_bytes(shards[0].data), _MOST_HASHED_ROWS)
    count, chunks = _chunks(len(shards[0].data), most)
    for start, seen in chunks:
        for first_row, band in bands.items():
            where = np.array([start, first_row + start, seen], np.uint32)
            parts = [hash_on_device(s.data, where, count, s.part_of(x)) for s in band]
            yield _Launched(first_row + start, seen, parts)


def _launch_from_host(x: np.ndarray) -> Iterator[_Launched]:
    count, chunks = _chunks(len(x), _moved_rows(x))
    for start, seen in chunks:
        words, where = host_words(x[start : start + count]), np.array([0, start, seen], np.uint32)
        part = hash_on_device(words, where, count, RowPart(words.shape[1:], (0,)))
        yield _Launched(start, seen, [part])


def _batches(shard: Shard, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Split the ``rows`` that lie in a shard into batches of a fixed size.

    Each batch is a slice of ``rows``, and those rows' indices in the shard, padded with an
    out-of-range index.
    """
    height, size = len(shard.data), _moved_rows(shard.data)
    bounds = np.array([shard.first_row, shard.first_row + height], rows.dtype)
    first, end = np.searchsorted(rows, bounds)
    for start in range(first, end, size):
        slots = slice(start, min(start + size, end))
        local_rows = np.full(size, height, np.int32)
        local_rows[: slots.stop - start] = rows[slots] - shard.first_row
        yield slots, local_rows


def _writable_shards(x: jax.Array, shape: tuple[int, ...], donate: bool) -> Iterator[Shard]:
    """The shards of ``x``, truncated or padded to ``shape``, and safe to donate.

    Narrow floats may be returned as integers with the same bits.
    """
    if shape == x.shape:
        for shard in _shards(x, replicas=True):
            if cpu_widens_writes(x.dtype):
                yield shard._replace(data=_to_bits(shard.data))
            else:
                yield shard if donate else shard._replace(data=jnp.copy(shard.data))
        return
    # With another height, the borders between the shards move.
    height = x.sharding.shard_shape(shape)[0]
    sources = sorted(_shards(x, replicas=False), key=lambda shard: shard.first_row)
    for device, index in x.sharding.addressable_devices_indices_map(shape).items():
        assert index is not None
        first_row, columns = index[0].start or 0, index[1:]
        pieces = [
            _cut(source.data, first_row - source.first_row, height)
            for source in sources
            if source.columns == columns
            and -len(source.data) < source.first_row - first_row < height
        ]
        pieces = pieces or [_cut(sources[0].data, 0, 0)]
        if x.committed:
            pieces = jax.device_put(pieces, device)
        yield Shard(_joined(pieces, height), first_row, columns)


def _cut(data: jax.Array, start: int, count: int) -> jax.Array:
    """Rows ``start`` to ``start + count`` of ``data``, clipped to it. ``start`` may be negative."""
    start, stop = max(0, start), min(len(data), start + count)
    return data if (start, stop) == (0, len(data)) else _slice_bits(data, start, stop)


# Narrow floats are moved as integers: XLA:CPU would widen them, and change the bits of a NaN.
_to_bits = jax.jit(to_bits)
_from_bits = jax.jit(from_bits, static_argnums=1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _slice_bits(data: jax.Array, start: int, stop: int) -> jax.Array:
    return to_bits(data)[start:stop]


@functools.partial(jax.jit, static_argnums=1)
def _joined(pieces: list[jax.Array], height: int) -> jax.Array:
    pieces = [to_bits(piece) for piece in pieces]
    missing = height - sum(map(len, pieces))
    return jnp.concatenate([*pieces, jnp.zeros((missing, *pieces[0].shape[1:]), pieces[0].dtype)])


@jax.jit
def _gather(data: jax.Array, rows: np.ndarray) -> jax.Array:
    return to_bits(data).at[rows].get(mode="clip", wrap_negative_indices=False)


@functools.partial(jax.jit, donate_argnums=0)
def _scatter(bits: jax.Array, rows: np.ndarray, values: np.ndarray) -> jax.Array:
    return bits.at[rows].set(values, mode="drop", wrap_negative_indices=False)
