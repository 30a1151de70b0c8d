"""Reading a file whose headers cannot be trusted."""

import os
from io import BufferedReader


class UnreadableError(ValueError):
    """What is wrong with a file. `load_paddle` adds the file's name."""


class Reader:
    """A binary file that checks each length against the bytes that are left, before it reads.

    ``what`` names the part of the file for an error message.
    """

    def __init__(self, file: BufferedReader) -> None:
        self.file = file
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)

    @property
    def left(self) -> int:
        return self.size - self.file.tell()

    def require(self, count: int, what: str) -> None:
        if not 0 <= count <= self.left:
            raise UnreadableError(
                f"it is truncated or damaged: {count:,} bytes are needed for {what} at byte "
                f"{self.file.tell():,}, and {self.left:,} are left"
            )

    def read(self, count: int, what: str) -> bytes:
        self.require(count, what)
        return self.file.read(count)

    def skip(self, count: int, what: str) -> None:
        self.require(count, what)
        self.file.seek(count, os.SEEK_CUR)

    def integer(self, count: int, what: str, *, signed: bool = False) -> int:
        """A little-endian integer of ``count`` bytes."""
        return int.from_bytes(self.read(count, what), "little", signed=signed)

    def peek(self, count: int, *, ahead: int = 0) -> bytes:
        """Up to ``count`` bytes from further on, without moving."""
        start = self.file.tell()
        self.file.seek(min(start + ahead, self.size))
        data = self.file.read(count)
        self.file.seek(start)
        return data
