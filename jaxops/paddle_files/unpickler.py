"""An unpickler that calls nothing that a file names, and only records what the file asks for.

Even NumPy's own constructors are out of a file's reach, since a forged dtype can make an array
read its bytes as pointers. `rebuild` makes values of the records afterwards.
"""

import pickle
import pickletools
from collections.abc import Iterable
from typing import Any, BinaryIO, ClassVar, Self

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
# The names in NumPy 1 and in protocol 2.
_RENAMED_MODULES = {
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "__builtin__": "builtins",
}
# Each name takes a few bytes of a file, and a class of some kilobytes here.
_MAX_NAMES = 10_000


class Call:
    """A call that a pickle asks for, and what the pickle then does to the result.

    Each class or function that a file names is a subclass, because a pickle may call either a name
    or its ``__new__``.
    """

    name: ClassVar[str] = "operator.call"
    args: tuple[Any, ...]
    kwargs: dict[str, object]
    state: Any
    elements: list[object]
    entries: dict[object, object]

    def __new__(cls, /, *args: object, **kwargs: object) -> Self:
        call = super().__new__(cls)
        call.args, call.kwargs = args, kwargs
        call.state, call.elements, call.entries = None, [], {}
        return call

    def __call__(self, *args: object) -> "Call":
        return Call(self, *args)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, item: object) -> None:
        self.entries[key] = item

    def extend(self, elements: Iterable[object]) -> None:
        self.elements.extend(elements)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self._classes: dict[str, type[Call]] = {}

    def find_class(self, module: str, name: str) -> type[Call]:
        full_name = f"{_RENAMED_MODULES.get(module, module)}.{name}"
        if full_name not in self._classes:
            if len(self._classes) == _MAX_NAMES:
                raise UnreadableError(f"it names more than {_MAX_NAMES:,} classes and functions")
            self._classes[full_name] = type("Call", (Call,), {"name": full_name})
        return self._classes[full_name]


def unpickle(reader: Reader) -> object:
    """The object in the file, with a `Call` in place of all but plain values and containers."""
    _check_lengths(reader)
    reader.file.seek(0)
    return _Unpickler(reader.file).load()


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
