"""The hash behind `fingerprint`: what it tells apart, and that it never changes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._base.row_hash import RowPart
from jaxops.primitives.hash_rows import hash_rows_p


def hashes(x):
    return jaxops.fingerprint(x)["data"].view(np.uint64)[: len(x)]


def by_definition(words):
    """The hash of one row, in Python's integers."""

    def key(number):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            number = (number ^ number >> shift) * factor % 2**32
        return number ^ number >> 16 | 1

    low = high = 0
    for position, word in enumerate(words):
        rounds = []
        for number, shift in enumerate((17, 16, 15), 1):
            word = (word ^ word >> shift) * key(3 * position + number) % 2**32
            rounds.append(word)
        low, high = low + rounds[1], high + rounds[2]
    return low % 2**32 + (high % 2**32 << 32)


PINNED = [
    (np.float32([1.0, -0.0, 2.5]), [0x3F800000, 0x80000000, 0x40200000], 0xC019851EC4E980E2),
    (np.array([1.0, -2.0], jnp.bfloat16), [0x3F80, 0xC000], 0x54B06F33ECFECFF6),
    (np.int8([-1, 7]), [0xFF, 7], 0x0646EC46ABE63534),
    (np.array([-1, 7], jnp.int4), [0xF, 7], 0x95A792F93744C96A),
    (np.array([False, True]), [0, 1], 0x493793BBA1534D05),
    (np.int64([2**40 + 5, -2]), [5, 256, 0xFFFFFFFE, 0xFFFFFFFF], 0x5535F0A1D2D710A6),
    (np.complex64([1 - 2j]), [0x3F800000, 0xC0000000], 0x4508E9BA53CA0011),
]


@pytest.mark.parametrize(("row", "words", "pinned"), PINNED, ids=[str(x[0].dtype) for x in PINNED])
def test_hashes_are_pinned(row, words, pinned):
    assert int(hashes(row[None])[0]) == by_definition(words) == pinned


@pytest.mark.parametrize(
    ("dtype", "shape", "count"),
    [
        ("float32", (16,), 8),
        ("float32", (), 5),
        ("bfloat16", (3, 7), 29),
        ("int8", (64,), 17),
        ("float8_e5m2", (5,), 30),
        ("bool", (3,), 7),
        ("uint32", (33,), 2003),
    ],
)
def test_the_native_kernel_gives_the_defined_hashes(dtype, shape, count, native):
    """It reads the last rows of the second of two column shards, whose first is all zeros."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    top = 2 if dtype.kind == "b" else 256**dtype.itemsize
    bits = rng.integers(0, top, (count + 3, *shape), f"u{dtype.itemsize}")
    part = RowPart((2 * shape[0], *shape[1:]), (shape[0], 0)) if shape else RowPart((), ())
    found = jax.jit(lambda x: hash_rows_p(x, jnp.int32(3), count=count, part=part))(
        bits.view(dtype)
    )
    zeros = [0] * (bits[0].size if shape else 0)
    expected = [by_definition(zeros + row.ravel().tolist()) for row in bits[3:]]
    assert np.asarray(found).view(np.uint64).ravel().tolist() == expected


def variants(row):
    """The row, and rows that differ from it by a flipped bit, two flipped bits, or a swap."""
    bits, rows = 8 * row.itemsize, [row]

    def flipped(*flips):
        changed = row.copy()
        for column, bit in flips:
            changed[column] ^= row.dtype.type(1 << bit)
        return changed

    rows += [flipped(flip) for flip in itertools.product(range(len(row)), range(bits))]
    for i, j in itertools.combinations(range(len(row)), 2):
        rows += [flipped((i, bit), (j, bit)) for bit in (0, bits // 2 - 1, bits - 1)]
        rows.append(flipped(*itertools.product((i, j), (bits // 2 - 1, bits - 1))))
        rows.append(row.copy())
        rows[-1][[i, j]] = row[[j, i]]
    return np.unique(rows, axis=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "float64"])
@pytest.mark.parametrize("fill", ["zeros", "ones", "counting", "normal"])
def test_structured_changes_change_each_half_of_the_hash(dtype, fill):
    """Among 2^13 rows, a good 32-bit hash has a collision once in 128 trials, and never two."""
    row = {
        "zeros": np.zeros(48),
        "ones": np.ones(48),
        "counting": np.arange(48),
        "normal": 10 * np.random.default_rng(0).standard_normal(48),
    }[fill].astype(dtype)
    rows = variants(row.view(f"u{row.itemsize}"))
    found = hashes(rows)
    assert len(np.unique(found)) == len(rows) > 4000
    for half in found.view(np.uint32).reshape(-1, 2).T:
        assert len(np.unique(half)) >= len(rows) - 1


def test_a_base_with_its_rows_in_another_order_is_another_base():
    base = np.repeat(np.float32([[1], [2], [2], [1], [0], [-1]]), 3, 1)
    delta = jaxops.changed_rows(base, jaxops.fingerprint(base))
    for other in np.unique(base[list(itertools.permutations(range(6)))], axis=0):
        if not np.array_equal(other, base):
            with pytest.raises(ValueError, match="not the base"):
                jaxops.apply_delta(other, delta)
