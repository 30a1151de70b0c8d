"""The 64-bit hash of a row. Stored fingerprints and deltas depend on it, so it must never change.

A row is a list of words: the bits of each element, in pieces of at most 32, the lowest first. Each
word is scrambled with three odd keys that belong to its position, and the hash is the sums after
the second and the third round, modulo 2^32. So:

- each round is a bijection, and a change to one word always changes both sums;
- the hashes of the parts of a row add up, however it is split among devices;
- only 32-bit arithmetic is needed.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

# An array of uint32. The host and the device share the arithmetic.
Words = TypeVar("Words", np.ndarray, jax.Array)
Pair = tuple[jax.Array, jax.Array]

# A product keeps a flip of the top bit as it is. With equal shifts, so would all three rounds.
SHIFTS = (17, 16, 15)


class RowPart(NamedTuple):
    """Where a shard's part of each row starts, in a whole row of ``row_shape``."""

    row_shape: tuple[int, ...]
    corner: tuple[int, ...]

    def positions(self, shape: Sequence[int], xp: ModuleType = np) -> np.ndarray:
        """The place in a flat row of each element of a part, with the shape ``(1, *shape)``."""
        position, *indices = xp.indices((1, *shape), np.uint32, sparse=True)
        for index, size, offset in zip(indices, self.row_shape, self.corner):
            position = position * np.uint32(size) + index + np.uint32(offset)
        return position


def odd_keys(position: Words, count: int = len(SHIFTS)) -> list[Words]:
    """Odd numbers that look random, from the last step of MurmurHash3."""
    keys = []
    for number in range(1, count + 1):
        key = position * np.uint32(count) + np.uint32(number)
        key = (key ^ key >> 16) * np.uint32(0x85EBCA6B)
        key = (key ^ key >> 13) * np.uint32(0xC2B2AE35)
        keys.append(key ^ key >> 16 | np.uint32(1))
    return keys


def scrambled(word: Words, position: Words) -> tuple[Words, Words]:
    """What a word adds to each half of the hash."""
    rounds = [word]
    for shift, key in zip(SHIFTS, odd_keys(position)):
        rounds.append((rounds[-1] ^ rounds[-1] >> shift) * key)
    return rounds[2], rounds[3]


def add_pairs(x: Pair, y: Pair) -> Pair:
    return x[0] + y[0], x[1] + y[1]


def sum_pair(pair: Pair, axes: tuple[int, ...]) -> Pair:
    """One reduction of both. XLA:CPU would write out the operand of a reduction of one array."""
    return lax.reduce(pair, (np.uint32(0), np.uint32(0)), add_pairs, axes) if axes else pair
