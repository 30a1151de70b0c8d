"""An unpickler that rebuilds arrays and plain containers, and calls nothing that a file names.

Even NumPy's own constructors are out of a file's reach, since a forged dtype can make an array
read its bytes as pointers. The file gets stand-ins that only record their arguments, and the
arrays are built from the records afterwards.
"""

import math
import pickle
import pickletools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxops.paddle_files.arrays import is_possible_shape
from jaxops.paddle_files.reader import Reader, UnreadableError

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# For the arguments that start with their own length, the number of bytes that give it.
_LENGTH_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# These take an object from `copyreg`'s cache, without asking `find_class`, or a memo index in text.
_FORBIDDEN = {"EXT1", "EXT2", "EXT4", "PUT"}


class _DtypeRecord:
    """Stands in for ``numpy.dtype``."""

    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biufcSU][1-9]\d*", code):
            raise UnreadableError(f"it has an array of dtype {code!r}, not of numbers or text")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class ArrayRecord:
    """Stands in for ``numpy.ndarray``."""

    def __init__(self, *empty_array: object) -> None:
        self._state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = state

    def build(self) -> np.ndarray:
        shape, record, is_fortran, data = self._state[-4:]
        dtype = np.dtype(record.dtype)
        if not is_possible_shape(shape, dtype):
            raise UnreadableError(f"it is damaged: an array has the shape {shape}")
        if math.prod(shape) * dtype.itemsize != len(data):
            raise UnreadableError(
                f"it is damaged: an array of {dtype} and shape {shape} has {len(data):,} bytes"
            )
        array = np.empty(0)
        # Unlike `np.frombuffer`, this gives a writable array without copying the bytes.
        array.__setstate__((1, shape, dtype, is_fortran, data))
        return array


def _array_from_buffer(
    data: bytes | bytearray, dtype: _DtypeRecord, shape: tuple[int, ...], order: str
) -> ArrayRecord:
    """An array of protocol 5, which Paddle takes on macOS where that is Python's default."""
    record = ArrayRecord()
    record.__setstate__((shape, dtype, order == "F", bytes(memoryview(data))))
    return record


def _scalar(record: _DtypeRecord, data: bytes | str) -> np.generic:
    (scalar,) = np.frombuffer(_latin1(data) if isinstance(data, str) else data, record.dtype)
    return scalar


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    """Protocol 2 has no bytes, and writes them as text to be encoded."""
    if encoding != "latin1":
        raise UnreadableError(f"it asks for the codec {encoding!r}")
    return text.encode("latin1")


def _dense_tensor(source: str, names: dict[str, object]) -> object:
    """Paddle writes a ``DenseTensor`` in a container as ``eval("data", {"data": array})``."""
    if source != "data":
        raise UnreadableError("it asks for builtins.eval, and a file's code is never run")
    return names["data"]


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.ndarray": ArrayRecord,
    "numpy.dtype": _DtypeRecord,
    "numpy._core.multiarray._reconstruct": ArrayRecord,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array_from_buffer,
    "_codecs.encode": _latin1,
    "builtins.bytes": _latin1,
    "builtins.eval": _dense_tensor,
    "builtins.complex": complex,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "builtins.tuple": tuple,
    "collections.OrderedDict": dict,
}
# The names in NumPy 1 and in protocol 2.
_RENAMED_MODULES = {
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "__builtin__": "builtins",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        full_name = f"{_RENAMED_MODULES.get(module, module)}.{name}"
        if full_name not in _STAND_INS:
            raise UnreadableError(
                f"it asks for {full_name}, and a file's code is never run. Only arrays, numbers, "
                "text and plain containers are loaded: save a state_dict() in place of an object."
            )
        # A pickle can set attributes on what it is given, so each gets a wrapper of its own.
        return partial(_STAND_INS[full_name])


def unpickle(reader: Reader) -> object:
    """The object in the file, with an `ArrayRecord` in place of each array."""
    _check_lengths(reader)
    reader.file.seek(0)
    return _Unpickler(reader.file, encoding="latin1").load()


def _check_lengths(reader: Reader) -> None:
    """Step through the opcodes first, since `pickle` allocates whatever a length claims."""
    while (code := reader.read(1, "the rest of the pickle")) != pickle.STOP:
        opcode = _OPCODES.get(code)
        if opcode is None or opcode.name in _FORBIDDEN:
            raise UnreadableError(
                f"it is damaged: the pickle has the opcode {code!r} at byte "
                f"{reader.file.tell() - 1:,}"
            )
        size = opcode.arg.n if opcode.arg else 0
        if opcode.name == "FRAME":
            reader.require(reader.integer(size, "a length"), "a frame of the pickle")
        elif opcode.name == "LONG_BINPUT":
            if (index := reader.integer(size, "an index")) > reader.file.tell():
                raise UnreadableError(f"it is damaged: the pickle has no object number {index:,}")
        elif size in _LENGTH_SIZES:
            reader.skip(reader.integer(_LENGTH_SIZES[size], "a length"), "a value of the pickle")
        elif size == pickletools.UP_TO_NEWLINE:
            for _ in range(2 if opcode.name in ("GLOBAL", "INST") else 1):
                reader.file.readline()
        else:
            reader.skip(size, "a value of the pickle")
    if reader.left:
        raise UnreadableError(f"it is not Paddle's: {reader.left:,} bytes follow the pickle")
