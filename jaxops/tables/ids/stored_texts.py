"""Byte strings as arrays in which most keep their place, so that a delta ships only the new ones.

The start of each text is a row of a matrix of *heads*. The rest of it, its *tail*, lies in an array
of *pages*. A tail begins at a page that a hash of its seat chooses, or right after the tail before
it. The pages are at most 60% full, so a new tail moves only a few others.
"""

import numpy as np

_HEAD_BYTES, _PAGE_BYTES = 8, 32
_GOLDEN = np.uint32(0x9E3779B9)


def spread(texts: list[bytes], seats: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray]:
    """The heads, with the texts in these seats, and the pages. Both are padded with zeros."""
    heads = np.zeros(height, f"S{_HEAD_BYTES}")
    heads[seats] = texts
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    starts, shape = hashed_places(seats, tail_lengths(lengths, _HEAD_BYTES))
    pages = bytearray(shape[0] * shape[1])
    for text, start in zip(texts, starts.tolist()):
        tail = text[_HEAD_BYTES:]
        pages[start : start + len(tail)] = tail
    return heads.view(np.uint8).reshape(height, -1), np.frombuffer(pages, np.uint8).reshape(shape)


def gather(
    heads: np.ndarray, pages: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> list[bytes]:
    """The texts that have these heads, and whose tails lie at ``starts``."""
    width, firsts, rest = heads.shape[1], heads.tobytes(), pages.tobytes()
    return [
        firsts[at : at + min(length, width)] + rest[start : start + max(length - width, 0)]
        for at, start, length in zip(
            range(0, len(firsts), width), starts.tolist(), lengths.tolist()
        )
    ]


def tail_lengths(lengths: np.ndarray, width: int) -> np.ndarray:
    return np.maximum(lengths.astype(np.int64) - width, 0)


def hashed_places(seats: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """The byte at which each tail starts, and the shape of the pages."""
    needed = int(lengths.sum()) * 5 // (3 * _PAGE_BYTES) + 1
    # Another number of pages moves every tail, so that number is 2**k or 3 * 2**k.
    unit = 1 << max(needed.bit_length() - 2, 0)
    pages = -(-needed // unit) * unit
    hashes = seats.astype(np.uint32) * _GOLDEN
    order = hashes.argsort()
    homes = (hashes[order].astype(np.uint64) * pages >> 32).astype(np.int64) * _PAGE_BYTES
    before = lengths[order].cumsum() - lengths[order]
    starts = np.empty_like(homes)
    starts[order] = np.maximum.accumulate(homes - before) + before
    return starts, (int((starts + lengths).max(initial=0)) // _PAGE_BYTES + 1, _PAGE_BYTES)


def joined_places(seats: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """The same in version 1, whose tails lie end to end."""
    return lengths.cumsum() - lengths, (int(lengths.sum()) // 256 + 1, 256)
