"""Protobuf's wire format: a run of fields, each a varint with its number and kind, and a value."""

from collections.abc import Iterator
from dataclasses import dataclass

_VARINT, _WITH_LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Message:
    """A message that is read only as deep as it is asked. Bad bytes raise ``ValueError``."""

    data: memoryview

    def integers(self, number: int) -> Iterator[int]:
        """The values of a field of 64-bit integers, whether they are packed or not."""
        for value in self._values(number):
            for bits in [value] if isinstance(value, int) else varints(value):
                yield bits - 2**64 if bits >= 2**63 else bits

    def strings(self, number: int) -> Iterator[str]:
        return (str(message.data, "utf-8") for message in self.messages(number))

    def messages(self, number: int) -> Iterator["Message"]:
        for value in self._values(number):
            if isinstance(value, int):
                raise ValueError(f"field {number} is a number, and not a message")
            yield Message(value)

    def _values(self, number: int) -> Iterator[int | memoryview]:
        rest = self.data
        value: int | memoryview
        while rest:
            tag, rest = _split_varint(rest)
            if tag & 7 == _VARINT:
                value, rest = _split_varint(rest)
            else:
                value, rest = _split_bytes(rest, tag & 7)
            if tag >> 3 == number:
                yield value


def to_varint(number: int) -> bytes:
    """Seven bits to a byte, lowest first, with the top bit set in all but the last."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + to_varint(number >> 7)


def varints(data: memoryview) -> Iterator[int]:
    while data:
        number, data = _split_varint(data)
        yield number


def _split_varint(data: memoryview) -> tuple[int, memoryview]:
    number = 0
    for i, byte in enumerate(data[:10]):
        number |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return number, data[i + 1 :]
    raise ValueError("a number does not end")


def _split_bytes(data: memoryview, kind: int) -> tuple[memoryview, memoryview]:
    if kind == _WITH_LENGTH:
        size, data = _split_varint(data)
    elif kind in _FIXED_SIZES:
        size = _FIXED_SIZES[kind]
    else:
        raise ValueError(f"a field is of the unknown kind {kind}")
    if size > len(data):
        raise ValueError(f"a field has {size:,} bytes, and {len(data):,} are left")
    return data[:size], data[size:]
