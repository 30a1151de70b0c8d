"""Sorting rows by radix, and numbering the runs of equal ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops._base.target import Target
from jaxops.lowering import small_tables
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.launch import Words, launch

# The counters of one digit, and the places that they point to, must stay in the first-level cache.
_MOST_DIGIT_BITS = 11


def _sort_kernel() -> Callable[..., None]:
    def kernel(
        start: int,
        stop: int,
        sizes: Buffer,
        rows: Buffer,
        merged: Buffer,
        order: Buffer,
        run: Buffer,
        spare_order: Buffer,
        spare_keys: Buffer,
        counters: Buffer,
    ) -> None:
        height, passes, digit_bits = sizes[0], sizes[1], sizes[2]
        count, mask = rows.size, counters.size - 1
        # Each pass moves the keys and the order to the other pair of buffers, and the last one
        # must land in `order`. Until then `run` holds keys.
        keys, slots, next_keys, next_slots = run, order, spare_keys, spare_order
        if passes % 2:
            keys, slots, next_keys, next_slots = next_keys, next_slots, keys, slots
        for i in range(count):
            keys[i] = rows[i] if 0 <= rows[i] < height else height
            slots[i] = i

        for shift in range(0, passes * digit_bits, digit_bits):
            for digit in range(counters.size):
                counters[digit] = 0
            for i in range(count):
                counters[keys[i] >> shift & mask] += 1
            place = 0
            for digit in range(counters.size):
                counters[digit], place = place, place + counters[digit]
            for i in range(count):
                key = keys[i]
                place = counters[key >> shift & mask]
                counters[key >> shift & mask] = place + 1
                next_keys[place], next_slots[place] = key, slots[i]
            keys, slots, next_keys, next_slots = next_keys, next_slots, keys, slots

        number, previous = -1, -1
        for i in range(count):
            key = run[i]
            if key < height:
                number += key != previous
                merged[number], previous = key, key
            run[i] = number if key < height else count
        for i in range(number + 1, merged.size):
            merged[i] = height

    return kernel


def find_runs(
    rows: jax.Array, *, height: int, slots: int, target: Target
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The merged rows, then the ``order`` and ``run`` of a `Summation`."""
    bits = max(1, height.bit_length())
    passes = -(-bits // _MOST_DIGIT_BITS)
    digit_bits = -(-bits // passes)
    lengths = (slots, *[rows.size] * 4, 2**digit_bits)
    merged, order, run, *_ = launch(
        _sort_kernel,
        (),
        (Words([height, passes, digit_bits]), rows),
        tuple(jax.ShapeDtypeStruct((n,), jnp.int32) for n in lengths),
        items=1,
        elements=rows.size,
        target=target,
    )
    if small_tables.is_small(height, rows.size, target):
        merged = small_tables.distinct_rows(rows, height, slots)
    return merged, order, run
