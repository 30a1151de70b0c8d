"""Paddle's binary streams: a `DenseTensor` or a `SelectedRows`, or several one after another.

They are little-endian, with no magic number, type tag or padding::

    DenseTensor    u32 version = 0
                   u64 number of LoD levels
                   for each level: u64 size in bytes, then the offsets as u64
                   body

    SelectedRows   u32 version = 0
                   u64 number of rows, then the rows as i64
                   i64 height
                   body

    body           u32 version = 0
                   i32 size of the descriptor in bytes
                   descriptor
                   the elements in row-major order
"""

import math
import struct
from typing import BinaryIO

import jax
import numpy as np

from jaxops._base.checks import MAX_HEIGHT
from jaxops.paddle_files import descriptor
from jaxops.paddle_files.arrays import as_storable
from jaxops.paddle_files.elements import read_elements
from jaxops.paddle_files.reader import Reader, UnreadableError
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import SelectedRows, parts_of
from jaxops.tensor.dense_tensor import DenseTensor
from jaxops.tensor.lod import Lod, as_lod
from jaxops.tensor.meta import DenseTensorMeta

VERSION = bytes(4)
# The LoD [[0]], which would also read as row 8 of no rows.
_LOD_OF_NO_SEQUENCES = struct.pack("<3Q", 1, 8, 0)


def read_stream(reader: Reader) -> DenseTensor | SelectedRows:
    _read_version(reader)
    return _read_selected_rows(reader) if _is_selected_rows(reader) else _read_dense_tensor(reader)


def write_stream(file: BinaryIO, name: str, x: object) -> None:
    if isinstance(x, SelectedRows):
        if x.ndim != x.value.ndim:
            raise ValueError(
                f"save_paddle: {name} is a stack of tables, which Paddle's SelectedRows cannot be"
            )
        rows, value = _live_slots(name, parts_of("save_paddle", x))
        file.write(VERSION + _words(rows.size) + _words(rows) + _words(x.height))
    else:
        value = as_storable(name, x)
        # Offsets that were made under a trace have not been checked yet. As a list they may
        # leave no padding, which Paddle cannot read.
        lod = as_lod("save_paddle", list(x.lod), value.shape) if isinstance(x, DenseTensor) else ()
        file.write(VERSION + _words(len(lod)))
        for level in lod:
            file.write(_words(8 * level.size) + _words(level))
    message = descriptor.encode(value.dtype, value.shape)
    file.write(VERSION + struct.pack("<i", len(message)) + message)
    file.write(value.ravel().view(np.uint8).data)


def _is_selected_rows(reader: Reader) -> bool:
    """Whether a body starts where that of a `SelectedRows` would.

    In a `DenseTensor` that place is in the descriptor or the LoD, where the start of a body would
    be an offset of ``2**32`` or more.
    """
    count = int.from_bytes(reader.peek(8), "little")
    start = reader.peek(9, ahead=8 + 8 * count + 8)
    if len(start) < 9 or reader.peek(24) == _LOD_OF_NO_SEQUENCES:
        return False
    version, size, tag = struct.unpack("<IiB", start)
    return version == 0 and size > 0 and tag == descriptor.DTYPE_TAG


def _read_dense_tensor(reader: Reader) -> DenseTensor:
    count = reader.integer(8, "the number of LoD levels or rows")
    reader.require(8 * count, f"{count:,} LoD levels or rows")
    levels = [_read_level(reader) for _ in range(count)]
    dtype, dims = _read_body_header(reader)
    lod = _checked_lod(levels, dims)
    holder = read_elements(reader, dtype, (math.prod(dims),))
    return DenseTensor(holder, DenseTensorMeta(dims, dtype), lod)


def _read_level(reader: Reader) -> np.ndarray:
    size = reader.integer(8, "the size of a LoD level")
    if size == 0 or size % 8:
        raise UnreadableError(
            "it is truncated or damaged: its header is that of neither a DenseTensor nor a "
            "SelectedRows"
        )
    return np.frombuffer(reader.read(size, "a LoD level"), "<u8")


def _checked_lod(levels: list[np.ndarray], dims: tuple[int, ...]) -> Lod:
    try:
        return as_lod("its LoD does not fit its tensor", levels, dims)
    except ValueError as error:
        raise UnreadableError(str(error)) from None


def _read_selected_rows(reader: Reader) -> SelectedRows:
    count = reader.integer(8, "the number of rows")
    rows = np.frombuffer(reader.read(8 * count, "the rows"), "<i8")
    height = reader.integer(8, "the height", signed=True)
    dtype, dims = _read_body_header(reader)
    if not 0 <= height <= MAX_HEIGHT:
        raise UnreadableError(f"a SelectedRows must have a height below 2**31, got {height}")
    # Such a row would become an empty slot, and its values would be lost.
    if (outside := rows[(rows < 0) | (rows >= height)]).size:
        raise UnreadableError(f"its SelectedRows of height {height} has the row {outside[0]}")
    if dims[:1] != (count,):
        raise UnreadableError(f"its SelectedRows has {count} rows, but values of shape {dims}")
    return SelectedRows(rows, height, read_elements(reader, dtype, dims))


def _read_version(reader: Reader) -> None:
    if (version := reader.read(4, "a version")) != VERSION:
        raise UnreadableError(
            f"it is damaged: expected version 0 at byte {reader.file.tell() - 4:,}, got {version!r}"
        )


def _read_body_header(reader: Reader) -> tuple[np.dtype, tuple[int, ...]]:
    _read_version(reader)
    size = reader.integer(4, "the size of a descriptor")
    if size > descriptor.MAX_SIZE:
        raise UnreadableError(f"it is damaged: no tensor has a descriptor of {size:,} bytes")
    return descriptor.decode(reader.read(size, "a descriptor"))


def _live_slots(name: str, x: Parts) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the values without the empty slots, which Paddle would take for rows."""
    if x.rows.ndim != 1:
        raise ValueError(
            f"save_paddle: {name} has batch axes {x.rows.shape[:-1]} from vmap. Save each alone."
        )
    rows, value = np.asarray(x.rows), as_storable(name, x.value)
    is_live = (rows >= 0) & (rows < x.height)
    return (rows, value) if is_live.all() else (rows[is_live], value[is_live])


def _words(numbers: int | np.ndarray | jax.Array) -> bytes:
    return np.asarray(numbers).astype("<i8").tobytes()
