"""Packing sequences of ids end to end, with their offsets and any padding."""

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple, SupportsIndex

import jax
import numpy as np

from jaxops._base.checks import MAX_HEIGHT
from jaxops._frontend import x64
from jaxops._frontend.arguments import as_int
from jaxops._frontend.forks import on_device_unless_forked
from jaxops._frontend.raw_ids import Keys, Kind, as_id_array, as_keys, plain_ids
from jaxops.tensor.lod import Lod
from jaxops.tensor.meta import DenseTensorMeta


class Packed(NamedTuple):
    """The ids of all the sequences, where each sequence starts, and the length with padding."""

    keys: Keys
    offsets: np.ndarray
    length: int

    def tensor_parts(self, values: np.ndarray, fill: int) -> tuple[jax.Array, DenseTensorMeta, Lod]:
        """The holder, meta and LoD of a tensor that has one of ``values`` for each id."""
        holder, offsets = on_device_unless_forked((padded(values, self.length, fill), self.offsets))
        return holder, DenseTensorMeta(holder.shape, holder.dtype), (offsets,)  # type: ignore[return-value]


def padded(values: np.ndarray, length: int, fill: int) -> np.ndarray:
    if len(values) == length:
        return values
    return np.concatenate(
        [values, np.full((length - len(values), *values.shape[1:]), fill, values.dtype)]
    )


def pack(op: str, sequences: object, capacity: SupportsIndex | None) -> Packed:
    parts = _entries(op, "sequences must be a list of sequences", sequences)
    if not set(map(type, parts)) <= {list, tuple}:
        parts = [_as_sequence(op, part) for part in parts]
    offsets = np.cumsum([0, *map(len, parts)])
    total = int(offsets[-1])
    length = total if capacity is None else as_int(op, "capacity", capacity)
    if not 0 <= length <= MAX_HEIGHT:
        raise ValueError(f"{op}: capacity must be from 0 to 2**31 - 1, got {length}")
    if total > length:
        raise ValueError(f"{op}: the sequences have {total} ids, but capacity is {length}")
    keys = as_keys(op, plain_ids(op, _joined(parts, total)))
    return Packed(keys, offsets.astype(np.int32), length)


def pack_integers(
    op: str, sequences: object, capacity: SupportsIndex | None, fill: SupportsIndex
) -> tuple[jax.Array, DenseTensorMeta, Lod]:
    """The holder, meta and LoD of a tensor of the ids themselves."""
    packed, fill = pack(op, sequences, capacity), as_int(op, "fill", fill)
    keys = packed.keys
    if keys.kind is not Kind.INTEGERS:
        raise TypeError(f"{op}: ids must be integers, got {keys.kind.plural}. {_USE_ROWS}")
    low = int(keys.codes.view(np.int64)[keys.details].min(initial=0))
    high = int(keys.codes[~keys.details].max(initial=0))
    if capacity is not None:
        low, high = min(low, fill), max(high, fill)
    return packed.tensor_parts(keys.codes.astype(_dtype_for(op, low, high)), fill)


_USE_ROWS = "Vocabulary.claim_sequences and assign_sequences turn any ids into a tensor of rows."


def _dtype_for(op: str, low: int, high: int) -> np.dtype:
    """JAX's widest integers, signed if they can be."""
    signed, unsigned = map(jax.dtypes.canonicalize_dtype, (np.int64, np.uint64))
    for dtype in (signed, unsigned):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return dtype
    remedy = _USE_ROWS if x64.has_x64() else f"{_USE_ROWS} {x64.REMEDY}"
    raise ValueError(
        f"{op}: {signed} cannot hold the ids and any fill, from {low} to {high}. {remedy}"
    )


def _entries(op: str, expected: str, items: object) -> list:
    """The entries of anything that has several, in an order that every process agrees on."""
    is_single = isinstance(items, str | bytes | bytearray) or getattr(items, "ndim", 1) == 0
    if is_single or isinstance(items, Set | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{op}: {expected}, got {type(items).__name__}")
    return list(as_id_array(op, items) if hasattr(items, "__array__") else items)


def _as_sequence(op: str, part: object) -> list | np.ndarray:
    if getattr(part, "ndim", 0) == 0:
        return _entries(op, "each sequence must be a list or a vector of ids", part)
    array = part if type(part) is np.ndarray else as_id_array(op, part)
    if array.ndim != 1:
        raise ValueError(f"{op}: each sequence must be a vector, got shape {array.shape}")
    return array


def _joined(parts: list, total: int) -> np.ndarray:
    parts = list(filter(len, parts))
    # Arrays of two dtypes would be promoted, as int64 and uint64 are to floats.
    if set(map(type, parts)) == {np.ndarray} and len({part.dtype for part in parts}) == 1:
        return np.concatenate(parts)
    return np.fromiter(itertools.chain.from_iterable(parts), object, total)
