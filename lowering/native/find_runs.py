"""Sorting rows by radix, and numbering the runs of equal ones."""

import jax
import jax.numpy as jnp

from jaxops._base.target import Target
from jaxops.lowering import small_tables
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.builder import Int, Variable, either, loop, when, where
from jaxops.lowering.native.runtime.launch import Words, launch

# The counters of one digit, and the places that they point to, must stay in the first-level cache.
_MOST_DIGIT_BITS = 11


def _sort_kernel(
    start: Int,
    stop: Int,
    sizes: Buffer,
    rows: Buffer,
    merged: Buffer,
    order: Buffer,
    run: Buffer,
    spare_order: Buffer,
    spare_keys: Buffer,
    *,
    passes: int,
) -> None:
    height, digit_bits, digits, count = sizes[0], sizes[1], sizes[2], rows.size
    counters = [Buffer.scratch(jnp.int32, 2**_MOST_DIGIT_BITS) for _ in range(passes)]

    def digit_of(key: Int, number: int) -> Int:
        return key >> number * digit_bits & digits - 1

    # Count the keys that have each digit, and from that find where the first of them goes.
    for digit in loop(0, digits):
        for counter in counters:
            counter[digit] = 0
    live = Variable(0)
    for i in loop(0, count):
        with when((key := rows[i]).is_index_of(height)):
            live.add(1)
            for number, counter in enumerate(counters):
                counter[digit_of(key, number)] += 1
    places = [Variable(0) for _ in counters]
    for digit in loop(0, digits):
        for counter, place in zip(counters, places):
            size = counter[digit]
            counter[digit] = place.get()
            place.add(size)

    # Each pass moves the keys and the order to the other pair of buffers, and the last one must
    # land in `order`. Until the runs are numbered, `run` holds keys.
    pairs = (spare_keys, spare_order), (run, order)

    def move(key: Int, slot: Int, number: int) -> None:
        (keys, slots), digit = pairs[(passes - number) % 2], digit_of(key, number)
        at = counters[number][digit]
        counters[number][digit] = at + 1
        keys[at], slots[at] = key, slot

    empty = Variable(live.get())  # Empty slots go straight to the end.
    for i in loop(0, count):
        with either((key := rows[i]).is_index_of(height)) as (then, otherwise):
            with then:
                move(key, i, 0)
            with otherwise:
                run[empty.get()], order[empty.get()] = count, i
                empty.add(1)
    for number in range(1, passes):
        keys, slots = pairs[(passes - number + 1) % 2]
        for i in loop(0, live.get()):
            move(keys[i], slots[i], number)
    _number_runs(run, live.get(), merged, height)


def _number_runs(run: Buffer, count: Int, merged: Buffer, height: Int) -> None:
    """Replace so many sorted keys by the numbers of their runs, and list the distinct ones."""
    number, previous = Variable(-1), Variable(-1)
    for i in loop(0, count):
        key = run[i]
        number.add(where(key != previous.get(), 1, 0))
        previous.set(key)
        merged[number.get()], run[i] = key, number.get()
    for i in loop(number.get() + 1, merged.size):
        merged[i] = height


def find_runs(
    rows: jax.Array, *, height: int, slots: int, target: Target
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The merged rows, then the ``order`` and ``run`` of a `Summation`."""
    bits = max(1, height.bit_length())
    passes = -(-bits // _MOST_DIGIT_BITS)
    digit_bits = -(-bits // passes)
    lengths = (slots, *[rows.size] * 4)
    merged, order, run, *_ = launch(
        _sort_kernel,
        dict(passes=passes),
        (Words([height, digit_bits, 2**digit_bits]), rows),
        tuple(jax.ShapeDtypeStruct((n,), jnp.int32) for n in lengths),
        items=1,
        elements=rows.size,
        target=target,
    )
    if rows.size >= small_tables.LEAST_SLOTS_TO_BEAT_KERNELS and small_tables.is_small(
        height, rows.size, target
    ):
        merged = small_tables.distinct_rows(rows, height, slots)
    return merged, order, run
