"""Hashing short rows. XLA sums the lanes of each row alone, which takes longer than reading it."""

import functools
import math

import jax
import numpy as np
from llvmlite import ir

from jaxops._base.row_hash import SHIFTS, RowPart, odd_keys
from jaxops._base.target import Target
from jaxops.lowering.native.rules import MOST_HASHED_COLUMNS
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.buffers import CACHE_LINE, Buffer
from jaxops.lowering.native.runtime.builder import INT32, Int, builder, loop, where
from jaxops.lowering.native.runtime.launch import launch

_MOST_LANES = 16
_PREFETCHED_BYTES = 2048


def _lanes(width: int) -> int:
    """A vector of this many holds the hashes of the rows of one item."""
    return min(_MOST_LANES, vectors.lanes_for(max(2, width)))


def _scrambled(word: ir.Value, keys: list[ir.Value]) -> list[ir.Value]:
    emit, rounds = builder(), []
    for shift, key in zip(SHIFTS, keys):
        word = emit.mul(emit.xor(word, emit.lshr(word, vectors.constant_like(word, shift))), key)
        rounds.append(word)
    return rounds[1:]


def _read_words(x: Buffer, index: Int, count: int, offset: int, lanes: int) -> ir.Value:
    """The lanes after ``count`` are zeros, which add nothing to a hash."""
    bits = vectors.resized(x.read(index, count, offset), count, lanes)
    if x.dtype.itemsize == 4:
        return vectors.bitcast(bits, INT32)
    return builder().zext(bits, vectors.retyped(bits, INT32))


def _sum_of_each(terms: list[ir.Value]) -> ir.Value:
    """One vector of the sums of as many vectors as it has lanes."""
    lanes, shuffle = len(terms), builder().shuffle_vector
    even, odd = (vectors.numbers(range(i, 2 * lanes, 2)) for i in (0, 1))
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2])
        terms = [vectors.add(shuffle(x, y, even), shuffle(x, y, odd)) for x, y in pairs]
    return terms[0]


def _hash_kernel(
    start: Int, stop: Int, x: Buffer, first: Buffer, keys: Buffer, out: Buffer, *, width: int
) -> None:
    lanes, first_row, size = _lanes(width), first[0], x.dtype.itemsize
    rows, columns = lanes // 2, range(0, width, lanes)
    counts = [min(lanes, width - column) for column in columns]
    keys_by_column = [
        [_read_words(keys, Int.of(i * width), count, column, lanes) for i in range(len(SHIFTS))]
        for column, count in zip(columns, counts)
    ]
    # The last item also takes the rows that are left over, in a group that overlaps its own.
    end = where(stop == out.rows // rows, out.rows, stop * rows)
    for next_row in loop(start * rows, end, rows):
        row = where(next_row < end - rows, next_row, end - rows)
        index, sums = (first_row + row) * width, []
        for byte in range(0, rows * width * size, CACHE_LINE):
            x.prefetch(index + (byte + _PREFETCHED_BYTES) // size)
        for offset in range(0, rows * width, width):
            terms = [
                _scrambled(_read_words(x, index, count, offset + column, lanes), column_keys)
                for column, count, column_keys in zip(columns, counts, keys_by_column)
            ]
            sums += [functools.reduce(vectors.add, half) for half in zip(*terms)]
        out.write(2 * row, _sum_of_each(sums), lanes)


def refusal(x: jax.Array, start: jax.Array, *, count: int, **_: object) -> str | None:
    width = math.prod(x.shape[1:])
    if x.dtype.itemsize > 4 or width > MOST_HASHED_COLUMNS:
        return f"the kernel takes rows of up to {MOST_HASHED_COLUMNS} elements of up to 32 bits"
    return "there are too few rows to fill a vector" if 2 * count < _lanes(width) else None


def hash_rows(
    x: jax.Array, start: jax.Array, *, count: int, part: RowPart, target: Target
) -> jax.Array:
    width = math.prod(x.shape[1:])
    keys = np.stack(odd_keys(part.positions(x.shape[1:]).ravel()))
    return launch(
        _hash_kernel,
        dict(width=width),
        (x, start, keys),
        (jax.ShapeDtypeStruct((count, 2), np.uint32),),
        items=2 * count // _lanes(width),
        elements=count * width,
        target=target,
    )[0]
