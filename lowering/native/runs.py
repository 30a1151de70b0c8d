"""The kernel behind merging, adding and updating rows: sum each run, and apply a function to it.

A run is summed in registers, in the order of its slots, by the part in which it starts.
"""

import math
from collections.abc import Callable

import jax

from jaxops._base.row_program import Arrays
from jaxops._base.summation import Summation
from jaxops._base.target import Target
from jaxops.lowering.native.runtime.bands import (
    add,
    band_maker,
    filled,
    load,
    multiply,
    repeat,
    store,
)
from jaxops.lowering.native.runtime.buffers import Buffer, prefetch_row
from jaxops.lowering.native.runtime.launch import Matrix, Words, launch
from jaxops.lowering.native.runtime.row_code import RowCode, row_function

# How many sorted positions ahead a term and its row of the state are fetched.
_LOOKAHEAD = 8


def _summing_kernel(code: RowCode) -> Callable[..., None]:
    band_at, lanes, apply = band_maker(code.banding), code.banding.lanes, row_function(code)

    def kernel(
        start: int,
        stop: int,
        sizes: Buffer,
        rows: Buffer,
        values: Buffer,
        order: Buffer,
        run: Buffer,
        picks: Buffer | None,
        weights: Buffer | None,
        read: tuple[Buffer, ...],
        shared: tuple[Buffer, ...],
        update: Buffer | None,
        state: tuple[Buffer, ...],
    ) -> None:
        height, count, last_pick = sizes[0], run.size, values.rows - 1
        if update is not None:
            for slot in range(start, min(stop, rows.size)):
                if not 0 <= rows[slot] < height:
                    for column in range(0, values.width, lanes):
                        store(update, slot, band_at(column), filled(update, band_at(column), 0.0))

        first = start
        while 0 < first < stop and run[first] == run[first - 1]:
            first += 1
        while first < stop and run[first] < rows.size:
            slot, end = run[first], first + 1
            while end < count and run[end] == slot:
                end += 1
            if end + _LOOKAHEAD < count and run[end + _LOOKAHEAD] < rows.size:
                prefetch_row((state, read), rows[run[end + _LOOKAHEAD]])
            row = rows[slot]
            for column in range(0, values.width if 0 <= row < height else 0, lanes):
                band = band_at(column)
                total = filled(values, band, 0.0)
                for position in range(first, end):
                    term, ahead = order[position], order[min(position + _LOOKAHEAD, count - 1)]
                    if column == 0:
                        prefetch_row(values, ahead if picks is None else picks[ahead])
                    pick = term if picks is None else min(max(picks[term], 0), last_pick)
                    found = load(values, pick, band)
                    if weights is None:
                        total = add(total, found)
                    else:
                        total = add(total, multiply(found, repeat(weights, term, band)))
                apply(total, band, row, state, read, shared, update, slot)
            first = end

    return kernel


def _merged_kernel(code: RowCode) -> Callable[..., None]:
    """The same for merged values, so that each slot is a run. One value may serve for all."""
    band_at, lanes, apply = band_maker(code.banding), code.banding.lanes, row_function(code)

    def kernel(
        start: int,
        stop: int,
        sizes: Buffer,
        rows: Buffer,
        values: Buffer,
        read: tuple[Buffer, ...],
        shared: tuple[Buffer, ...],
        update: Buffer | None,
        state: tuple[Buffer, ...],
    ) -> None:
        height, last = sizes[0], values.rows - 1
        for slot in range(start, stop):
            if slot + _LOOKAHEAD < rows.size:
                prefetch_row((state, read), rows[slot + _LOOKAHEAD])
            row = rows[slot]
            for column in range(0, values.width, lanes):
                band = band_at(column)
                if 0 <= row < height:
                    value = load(values, min(slot, last), band)
                    apply(value, band, row, state, read, shared, update, slot)
                elif update is not None:
                    store(update, slot, band, filled(update, band, 0.0))

    return kernel


def apply_to_runs(
    code: RowCode,
    rows: jax.Array,
    values: jax.Array,
    summation: Summation | None,
    *,
    height: int,
    target: Target,
    update: jax.ShapeDtypeStruct | None = None,
    state: Arrays = (),
    read: Arrays = (),
    shared: Arrays = (),
) -> tuple[jax.Array, Arrays]:
    """The update of each of the distinct ``rows``, which is zero if it is empty, and the state."""
    items = rows.size if summation is None else summation.run.size
    sorted_terms = (
        ()
        if summation is None
        else (summation.order, summation.run, summation.picks, summation.weights)
    )
    as_rows = tuple(Matrix(x, 1) for x in shared)
    return launch(
        _merged_kernel if summation is None else _summing_kernel,
        (code,),
        (Words([height]), rows, values, *sorted_terms, tuple(read), as_rows),
        (update, tuple(state)),
        items=items,
        elements=items * math.prod(values.shape[1:]),
        target=target,
    )
