"""The kernel behind merging, adding and updating rows: sum each run, and apply a function to it.

A run is summed in registers, in the order of its slots, by the part in which it starts.
"""

from functools import partial
from typing import cast

import jax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.row_program import Arrays
from jaxops._base.stacks import unflattened
from jaxops._base.summation import Summation
from jaxops._base.target import Target
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.bands import (
    Band,
    Lanes,
    Total,
    fill,
    load,
    lookahead,
    prefetch,
    store,
)
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.builder import (
    Bool,
    Int,
    Variable,
    do_while,
    loop,
    maximum,
    minimum,
    when,
    where,
    while_,
)
from jaxops.lowering.native.runtime.launch import Matrix, Words, launch
from jaxops.lowering.native.runtime.row_code import WIDEST_WHOLE_ROW, RowCode
from jaxops.lowering.native.runtime.row_function import RowFunction

# Most runs are short, so wider bands would only take longer to compile.
_SUMMED_COLUMNS = 96


def _clear_empty_slots(
    start: Int, stop: Int, rows: Buffer, height: Int, update: Buffer | None, whole_row: Band
) -> None:
    if update is None:
        return
    zero = vectors.constant(vectors.memory_type(update.dtype), 0, 1)
    for slot in loop(start, minimum(stop, rows.size)):
        with when(~rows[slot].is_index_of(height)):
            fill(update, slot, whole_row, zero)


class _RowsOfRuns:
    """Stands for the rows where there is no table: row 0 for each slot that has a run, else -1."""

    def __init__(self, run: Buffer, slots: Int) -> None:
        self.size, low, high = slots, Variable(0), Variable(run.size)
        with while_(lambda: low.get() < high.get()):  # Find the first empty position.
            middle = (low.get() + high.get()) >> 1
            is_live = run[middle] < slots
            low.set(where(is_live, middle + 1, low.get()))
            high.set(where(is_live, high.get(), middle))
        self._count = where(low.get() > 0, run[maximum(low.get() - 1, 0)] + 1, 0)

    def __getitem__(self, slot: Int) -> Int:
        return where(slot < self._count, 0, -1)


def _summing_kernel(
    start: Int,
    stop: Int,
    sizes: Buffer,
    given_rows: Buffer | None,
    values: Buffer,
    order: Buffer,
    run: Buffer,
    picks: Buffer | None,
    weights: Buffer | None,
    read: tuple[Buffer, ...],
    shared: tuple[Buffer, ...],
    update: Buffer | None,
    state: tuple[Buffer, ...],
    *,
    code: RowCode,
) -> None:
    height, last = sizes[0], run.size - 1
    rows = given_rows or cast(Buffer, _RowsOfRuns(run, sizes[1]))
    apply = RowFunction(code, rows, state, read, shared, update)
    sums = Buffer.scratch(accumulator_dtype(values.dtype), min(code.width, WIDEST_WHOLE_ROW))
    _clear_empty_slots(start, stop, rows, height, update, apply.whole_row)

    def slot_at(position: Int) -> Int:
        return run[minimum(position, last)]

    def is_in_run(position: Variable, slot: Int) -> Bool:
        return (position.get() <= last) & (slot_at(position.get()) == slot)

    def sum_run(first: Int, slot: Int, band: Band) -> Lanes:
        """This leaves ``position`` after the run."""
        total = Total(band, sums.dtype, 0.0)
        position.set(first)
        with do_while(lambda: is_in_run(position, slot)):
            term = order[position.get()]
            ahead = order[minimum(position.get() + lookahead(values, code.width), last)]
            prefetch(values, ahead if picks is None else picks[ahead], band)
            pick = term if picks is None else minimum(maximum(picks[term], 0), values.rows - 1)
            weight = (
                None if weights is None else vectors.to_working(weights.read(term), weights.dtype)
            )
            total.include(vectors.add, load(values, pick, band), weight)
            position.add(1)
        return total.get()

    def summed(section: Band, band: Band) -> Lanes:
        return load(sums, 0, band.within(section))

    position = Variable(start)
    with when(start > 0):
        earlier = run[start - 1]
        with while_(lambda: (position.get() < stop) & is_in_run(position, earlier)):
            position.add(1)
    with while_(lambda: (position.get() < stop) & (slot_at(position.get()) < rows.size)):
        first = position.get()
        slot = run[first]
        for section in apply.whole_row.split(WIDEST_WHOLE_ROW):
            for band in section.split(_SUMMED_COLUMNS):
                store(sums, 0, band.within(section), sum_run(first, slot, band))
            with when(rows[slot].is_index_of(height)):
                apply(slot, section, partial(summed, section))


class _ListedOrAllRows:
    """The listed rows, or if there are fewer of those than slots, each slot's own number.

    So one kernel serves both uses, and a pass over all rows needs no temporary of the table's
    height.
    """

    def __init__(self, listed: Buffer, slots: Int) -> None:
        self._listed, self.size = listed, slots

    def __getitem__(self, slot: Int) -> Int:
        listed = self._listed
        return where(listed.size < self.size, slot, listed[minimum(slot, listed.size - 1)])


def _merged_kernel(
    start: Int,
    stop: Int,
    sizes: Buffer,
    listed: Buffer,
    values: Buffer,
    read: tuple[Buffer, ...],
    shared: tuple[Buffer, ...],
    update: Buffer | None,
    state: tuple[Buffer, ...],
    *,
    code: RowCode,
) -> None:
    """The same for merged values, so that each slot is a run. One value may serve for all."""
    height, rows = sizes[0], cast(Buffer, _ListedOrAllRows(listed, sizes[1]))
    apply = RowFunction(code, rows, state, read, shared, update)
    _clear_empty_slots(start, stop, rows, height, update, apply.whole_row)
    for slot in loop(start, stop):
        with when(rows[slot].is_index_of(height)):
            gradient = partial(load, values, minimum(slot, values.rows - 1))
            apply(slot, apply.whole_row, gradient)


def apply_to_runs(
    code: RowCode,
    rows: jax.Array | None,
    values: jax.Array,
    summation: Summation | None,
    *,
    height: int,
    target: Target,
    update: jax.ShapeDtypeStruct | None = None,
    state: Arrays = (),
    read: Arrays = (),
    shared: Arrays = (),
    slots: int,
    levels: int | None = None,
) -> tuple[jax.Array, Arrays]:
    """The update of each of so many ``slots`` of distinct ``rows``, and the new state.

    The update of an empty slot is zero. Without ``rows``, every run of the summation is live.
    Without a summation, too few ``rows`` stand for all the rows in order.
    """
    items = slots if summation is None else summation.run.size
    sorted_terms = (
        ()
        if summation is None
        else (summation.order, summation.run, summation.picks, summation.weights)
    )
    as_rows = tuple(Matrix(x, 1) for x in shared)
    result, fresh = launch(
        _merged_kernel if summation is None else _summing_kernel,
        dict(code=code),
        (Words([height, slots]), rows, values, *sorted_terms, tuple(read), as_rows),
        (update, tuple(Matrix(unflattened(x, levels), len(x)) for x in state)),
        items=items,
        elements=items * code.width,
        target=target,
    )
    return result, tuple(x.reshape(old.shape) for x, old in zip(fresh, state))
