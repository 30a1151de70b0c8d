"""Storing byte strings in arrays, such that adding a string moves few of the others.

This keeps the `changed_rows` of a saved vocabulary small. The first 8 bytes of each string, its
*head*, are a row of a matrix. The remaining bytes, its *tail*, are in a second matrix, whose rows
are called *pages*. A tail begins at the page that a hash of its seat chooses or, if that position
is taken, right after the previous tail. The pages are at most 60% full, so a new tail displaces
only a few others.
"""

import numpy as np

_HEAD_BYTES, _PAGE_BYTES = 8, 32
_GOLDEN = np.uint32(0x9E3779B9)


def spread(texts: list[bytes], seats: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Store ``texts`` in ``seats``, and return the heads and the pages, both padded with zeros."""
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
    # Changing the number of pages moves every tail, so it is rounded up to 2**k or 3 * 2**k.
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
    """Like `hashed_places`, for version 1 of the format, whose tails are concatenated."""
    return lengths.cumsum() - lengths, (int(lengths.sum()) // 256 + 1, 256)
