"""The protobuf message that gives the dtype and the dims of a stream's elements.

It is a run of varints: the tag 0x08 and the dtype's code, then for each axis the tag 0x10 and its
length.
"""

import numpy as np

from jaxops.paddle_files.arrays import CODE_OF_DTYPE, DTYPE_OF_CODE, MAX_RANK, is_possible_shape
from jaxops.paddle_files.protobuf import to_varint, varints
from jaxops.paddle_files.reader import UnreadableError

DTYPE_TAG = 0x08
_DIM_TAG = 0x10
# A field is a tag and a varint of at most ten bytes.
MAX_SIZE = 11 * (1 + MAX_RANK)


def encode(dtype: np.dtype, dims: tuple[int, ...]) -> bytes:
    return _message(CODE_OF_DTYPE[dtype], dims)


def decode(message: bytes) -> tuple[np.dtype, tuple[int, ...]]:
    try:
        values = list(varints(memoryview(message)))[1::2]
    except ValueError:
        values = []
    if not values or _message(values[0], tuple(values[1:])) != message:
        raise UnreadableError(f"it is damaged: {message!r} does not describe a tensor")
    code, dims = values[0], tuple(values[1:])
    if code not in DTYPE_OF_CODE:
        raise UnreadableError(f"it has a tensor of the unknown dtype code {code}")
    dtype = DTYPE_OF_CODE[code]
    if len(dims) > MAX_RANK or not is_possible_shape(dims, dtype):
        raise UnreadableError(f"it is damaged: no tensor has the dims {dims}")
    return dtype, dims


def _message(code: int, dims: tuple[int, ...]) -> bytes:
    fields = [(DTYPE_TAG, code), *((_DIM_TAG, length) for length in dims)]
    return b"".join(bytes([tag]) + to_varint(value) for tag, value in fields)
