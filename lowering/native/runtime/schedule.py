"""The first operand of every call: 64-bit words that say what to run, and on what.

It holds, in order:

1. The header, whose words are named below.
2. For each result, its size in bytes if it should get huge pages, else zero.
3. For each buffer of the kernel, a descriptor, whose words are named below too.
4. The kernel's own `Words`, which some descriptors point back to.

Sizes are kept here, and not read from the buffers' shapes, because reshaping an array for the call
would make XLA copy it where it could have been updated in place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The header. A task is one part of one example, and DESCRIPTORS is where those start.
TASKS, PARTS, ITEMS, DESCRIPTORS, HEADER_WORDS = range(5)
# A descriptor. It ends with the byte offset of each example's matrix.
NUMBER, ROWS, WIDTH, OFFSETS = range(4)


class Descriptor(NamedTuple):
    """Where a kernel's buffer is.

    Attributes:
        number: The operand that holds an input, or the result that holds an output.
        rows: The rows of its matrix.
        width: The columns.
        offsets: For each example, the bytes before its matrix.
    """

    number: int
    rows: int
    width: int
    offsets: np.ndarray


def write(
    parts: int,
    items: int,
    examples: int,
    huge_pages: Sequence[int],
    buffers: Sequence[Descriptor | Sequence[int]],
) -> np.ndarray:
    """The schedule as pairs of int32, which need no x64. A buffer may be given as its words."""
    words = [parts * examples, parts, items, HEADER_WORDS + len(huge_pages), *huge_pages]
    end_of_descriptors, own = len(words) + len(buffers) * (OFFSETS + examples), list[int]()
    for buffer in buffers:
        if not isinstance(buffer, Descriptor):
            offsets = np.full(examples, 8 * (end_of_descriptors + len(own)))
            own += buffer
            buffer = Descriptor(0, len(buffer), 1, offsets)
        words += [buffer.number, buffer.rows, buffer.width, *buffer.offsets]
    return np.array(words + own, np.int64).view(np.int32)
