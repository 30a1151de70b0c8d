"""Byte strings as arrays in which each keeps its place, so that a delta ships only the new ones.

Each has a row of a matrix, whose width suits most of them. What the longest have beyond that width
is joined in an overflow.
"""

import io

import numpy as np

# A delta keeps a hash for each row of an array, so the overflow has long rows.
_OVERFLOW_WIDTH = 256


def spread(texts: list[bytes], rows: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrix, with the texts in these rows, and the overflow. Both are padded with zeros."""
    width = _width(list(map(len, texts)))
    matrix = np.zeros(height, f"S{width}")
    matrix[rows] = texts
    rest = b"".join(text[width:] for text in texts if len(text) > width)
    overflow = np.zeros(_overflow_shape(len(rest)), np.uint8)
    overflow.ravel()[: len(rest)] = np.frombuffer(rest, np.uint8)
    return matrix.view(np.uint8).reshape(height, width), overflow


def fits(overflow: np.ndarray, lengths: np.ndarray, width: int) -> bool:
    """Whether ``overflow`` has the size that texts of these lengths give it."""
    return overflow.shape == _overflow_shape(int((lengths[lengths > width] - width).sum()))


def gather(starts: np.ndarray, overflow: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    """The texts whose rows of the matrix are ``starts``."""
    width, data, rest = starts.shape[1], starts.tobytes(), io.BytesIO(overflow.tobytes())
    return [
        data[at : at + min(length, width)] + rest.read(max(length - width, 0))
        for at, length in zip(range(0, len(data), width), lengths.tolist())
    ]


def _width(lengths: list[int]) -> int:
    """Enough for the longest or for twice the mean, rounded up so that it seldom changes."""
    longest, twice_the_mean = max(lengths, default=0), 2 * sum(lengths) // max(len(lengths), 1)
    return max(8, min(-(-longest // 8) * 8, 1 << twice_the_mean.bit_length()))


def _overflow_shape(size: int) -> tuple[int, int]:
    return size // _OVERFLOW_WIDTH + 1, _OVERFLOW_WIDTH
