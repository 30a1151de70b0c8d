"""The stored form of a fingerprint and of a delta.

Each is a dict of four NumPy arrays. None is empty and all are uint8 or uint32, so that no
checkpoint format drops, truncates or refuses them.

- ``version``: the version of this format.
- ``header``: JSON, compressed by zlib, with a record for each leaf.
- ``data``: bytes. Each leaf has a part, which starts at a multiple of 16.
- ``checksum``: the CRC-32 of the header, and of a delta's data. A fingerprint's data is not
  checked, because a damaged hash only adds an unchanged row to the next delta.

In a fingerprint, a leaf's part holds a hash for each row. In a delta, it holds the changed rows,
followed by their indices.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxops._jax.pytrees import PyTree
from jaxops.tables.deltas.leaves import ArrayType

VERSION = 1
FINGERPRINT, DELTA = "fingerprint", "delta"
_ALIGNMENT = 16
_DTYPES = {"version": np.uint32, "header": np.uint8, "data": np.uint8, "checksum": np.uint32}

Stored: TypeAlias = dict[str, np.ndarray]
Loaded: TypeAlias = Mapping[str, ArrayLike]


class Summary(NamedTuple):
    """The dtype, shape and digest of an array, which together identify its contents."""

    type: ArrayType
    digest: int

    @staticmethod
    def from_json(record: PyTree) -> "Summary":
        (dtype, shape), digest = record
        return Summary(ArrayType(dtype, tuple(shape)), digest)

    @property
    def nbytes(self) -> int:
        """The size of its part of a fingerprint."""
        return 8 * self.type.height


class Change(NamedTuple):
    """How a delta changes a leaf. ``kind`` is the new `Leaf.kind`, and ``rows`` is a count."""

    before: Summary
    after: Summary
    kind: str
    rows: int

    @staticmethod
    def from_json(record: PyTree) -> "Change":
        before, after, kind, rows = record
        return Change(Summary.from_json(before), Summary.from_json(after), kind, rows)

    @property
    def nbytes(self) -> int:
        """The size of its part of a delta."""
        return self._value_bytes + index_bytes(self.rows, self.after.type.height)

    @property
    def _value_bytes(self) -> int:
        return self.rows * self.after.type.row_bytes

    def values(self, part: np.ndarray) -> np.ndarray:
        """A view of the changed rows."""
        dtype, shape = self.after.type
        return np.ndarray((self.rows, *shape[1:]), dtype, part)

    def write_index(self, part: np.ndarray, rows: np.ndarray) -> None:
        index = part[self._value_bytes :]
        if len(index) == 4 * self.rows:
            index[:] = rows.astype("<i4", copy=False).view(np.uint8)
        elif len(index):
            mask = np.zeros(self.after.type.height, bool)
            mask[rows] = True
            index[:] = np.packbits(mask)

    def read_index(self, part: np.ndarray) -> np.ndarray:
        index = part[self._value_bytes :]
        if len(index) == 4 * self.rows:
            return index.view("<i4")
        if len(index):
            return np.flatnonzero(np.unpackbits(index))
        return np.arange(self.rows, dtype=np.int32)


def index_bytes(rows: int, height: int) -> int:
    """The size of the index: int32 row numbers or a bitmask, or nothing if all rows are stored."""
    return 0 if rows == height else min(4 * rows, -(-height // 8))


def allocate(sizes: Iterable[int]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Data with parts of these sizes, and a view of each."""
    sizes = list(sizes)
    data = np.zeros(max(1, sum(map(_aligned, sizes))), np.uint8)
    return data, parts_of(data, sizes)


def parts_of(data: np.ndarray, sizes: Iterable[int]) -> list[np.ndarray]:
    parts, start = [], 0
    for size in sizes:
        parts.append(data[start : start + size])
        start += _aligned(size)
    return parts


class Unpacked(NamedTuple):
    """A fingerprint or a delta.

    Attributes:
        records: For each leaf, a `Summary` or a `Change`. After `unpack`, these are JSON lists.
        constants: The `Contents.constants` of the tree.
        data: The leaves' parts, in the order of the records.
    """

    records: Mapping[str, PyTree]
    constants: dict[str, str]
    data: np.ndarray


def pack(what: str, unpacked: Unpacked) -> Stored:
    records, constants, data = unpacked
    text = json.dumps([what, len(data), records, constants], separators=(",", ":"))
    header = np.frombuffer(zlib.compress(text.encode()), np.uint8).copy()
    checksum = [zlib.crc32(header.data), zlib.crc32(data.data) if what == DELTA else 0]
    return {
        "version": np.array([VERSION], np.uint32),
        "header": header,
        "data": data,
        "checksum": np.array(checksum, np.uint32),
    }


def unpack(op: str, name: str, what: str, stored: Loaded) -> Unpacked:
    """Validate and decode the argument ``name``. ``what`` is `FINGERPRINT` or `DELTA`."""
    if not isinstance(stored, Mapping) or "version" not in stored:
        got = f"keys {list(stored)}" if isinstance(stored, Mapping) else type(stored).__name__
        raise TypeError(f"{op}: {name} must be a {what}, with the keys {list(_DTYPES)}, got {got}")
    if (version := np.ravel(stored["version"]).tolist()) != [VERSION]:
        raise ValueError(
            f"{op}: {name} has format version {', '.join(map(str, version))}, and this release of "
            f"jaxops reads version {VERSION}. It is from a later release, or is damaged."
        )

    damaged = f"{op}: {name} is damaged"
    arrays = {key: np.ascontiguousarray(stored[key]) for key in _DTYPES if key in stored}
    for key, dtype in _DTYPES.items():
        if key not in arrays or arrays[key].dtype != dtype or arrays[key].ndim != 1:
            raise ValueError(f"{damaged}: it must have a vector of {np.dtype(dtype)} named {key!r}")
    header, data, checksum = arrays["header"], arrays["data"], arrays["checksum"].tolist()
    if checksum[:1] != [zlib.crc32(header.data)]:
        raise ValueError(f"{damaged}: its header does not match its checksum")
    found, size, records, constants = json.loads(zlib.decompress(header.data))
    if found != what:
        raise TypeError(f"{op}: {name} must be a {what}, got a {found}")
    if len(data) != size:
        raise ValueError(f"{damaged}: its data has {len(data)} bytes, and should have {size}")
    if what == DELTA and checksum[1:] != [zlib.crc32(data.data)]:
        raise ValueError(f"{damaged}: its data does not match its checksum")
    return Unpacked(records, constants, data)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
