"""Emitting a `RowCode`, with each value computed no more often than its `Level` asks.

What all rows share is computed before the kernel's loops. The numbers of each row, such as how far
it lags, are computed for a batch of rows at once, a row in each lane. Elements are computed in a
loop over the row, so the code is as short for a wide row as for a narrow one.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax import lax
from llvmlite import ir

from jaxops._base.dtypes import accumulator_dtype
from jaxops.lowering.native.runtime import bands, vectors
from jaxops.lowering.native.runtime.bands import Band, Lanes, Total
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.builder import (
    INT32,
    Int,
    Variable,
    as_word,
    builder,
    loop,
    minimum,
    when,
    where,
)
from jaxops.lowering.native.runtime.operations import REDUCTIONS, emit_operation
from jaxops.lowering.native.runtime.row_code import Level, RowCode

# The same on every machine, so that a row is reduced in the same order.
_LANES = 16

# Working vectors, by the numbers of their values.
Known = dict[int, ir.Value]


class RowFunction:
    """Applies the code to the row of one slot after another. Make it outside the kernel's loops.

    Attributes:
        whole_row: The band of all columns.
    """

    def __init__(
        self,
        code: RowCode,
        rows: Buffer,
        state: Sequence[Buffer],
        read: Sequence[Buffer],
        shared: Sequence[Buffer],
        update: Buffer | None,
    ) -> None:
        self.whole_row = Band(code.width, _LANES, 0, code.width)
        self._values, self._rows, self._update = code.values, rows, update
        # The buffers and the places, by the numbers of their values. The gradient is the first.
        self._tables = dict(enumerate((*state, *read), 1))
        self._shared = dict(enumerate(shared, 1 + len(self._tables)))
        self._row_number = 1 + len(self._tables) + len(shared)
        self._column_number = self._row_number + 1
        self._results = [self._uncast(number) for number in code.results]
        new_state = dict(enumerate(self._results[update is not None :], 1))
        self._row_results = {i: x for i, x in new_state.items() if self._is_row(i)}
        self._number_results = {i: x for i, x in new_state.items() if not self._is_row(i)}

        self._live = self._needed(self._results, {})
        self._for_all_rows: Known = {
            number: vectors.to_working(x.read(0), x.dtype)
            for number, x in self._shared.items()
            if self._values[number].level == Level.CALL
        }
        self._evaluate(self._at(Level.CALL), self._for_all_rows)

        later = (self._values[i] for i in self._live if self._values[i].level > Level.ROW)
        used_later = set(self._results).union(*(value.operands for value in later))
        self._batch = {
            number: Buffer.scratch(accumulator_dtype(self._values[number].dtype), _LANES)
            for number in self._at(Level.ROW)
            if number in used_later
        }
        self._batch_start = Variable(-_LANES)

    def __call__(self, slot: Int, section: Band, gradient: Callable[[Band], Lanes]) -> None:
        """Write a section of the slot's update and of its row's state.

        Unless the code is elementwise, the section must be the whole row.
        """
        row = self._rows[slot]
        numbers = self._for_all_rows | self._numbers_of(slot)

        def elements(wanted: Iterable[int], band: Band) -> Known:
            known = numbers | self._arguments(self._needed(wanted, numbers), row, band, gradient)
            return self._evaluate(wanted, known)

        for number in self._at(Level.REDUCED):
            if self._values[number].primitive in REDUCTIONS:
                numbers[number] = self._reduce(number, elements)
            else:
                self._evaluate([number], numbers)

        sinks = [(self._tables[i], row, x) for i, x in self._row_results.items()]
        if self._update is not None:
            sinks.append((self._update, slot, self._results[0]))
        tables = [x for number, x in self._tables.items() if self._is_row(number)]
        if tables:
            next_row = self._row_near(
                slot + bands.lookahead(tables[0], section.row_width * len(tables))
            )
        for band in section.split(_LANES):
            for table in tables:
                bands.prefetch(table, next_row, band)
            known = elements([result for *_, result in sinks], band)
            for buffer, at, result in sinks:
                x = vectors.spread(known[result], vectors.lanes_for(band.width))
                stored = Lanes(buffer.dtype, [vectors.to_memory(x, buffer.dtype)])
                bands.store(buffer, at, band, stored)
        for number, result in self._number_results.items():
            table = self._tables[number]
            table.write(row, vectors.to_memory(numbers[result], table.dtype))

    def _uncast(self, number: int) -> int:
        """A result has the dtype of its buffer, so storing it does a last cast anyway."""
        value = self._values[number]
        return value.operands[0] if value.primitive is lax.convert_element_type_p else number

    def _is_row(self, number: int) -> bool:
        return self._values[number].level == Level.ELEMENT

    def _at(self, level: Level) -> list[int]:
        return [number for number in self._live if self._values[number].level == level]

    def _row_near(self, slot: Int) -> Int:
        return self._rows[minimum(slot, self._rows.size - 1)]

    def _needed(self, wanted: Iterable[int], known: Known) -> list[int]:
        """What must be computed to get from the known values to the wanted ones, in order."""
        needed = set(wanted) - known.keys()
        for number in reversed(range(len(self._values))):
            if number in needed:
                needed.update(i for i in self._values[number].operands if i not in known)
        return sorted(needed)

    def _evaluate(self, wanted: Iterable[int], known: Known) -> Known:
        """Add the wanted values to the known ones, which have the arguments that they need."""
        for number in self._needed(wanted, known):
            dtype, _, primitive, operands, exponent, constant = self._values[number]
            if primitive is None:
                item = np.frombuffer(constant or b"", dtype)[0].item()
                known[number] = vectors.constant(vectors.working_type(dtype), item, 1)
            else:
                lanes = max(known[i].type.count for i in operands)
                given = [vectors.spread(known[i], lanes) for i in operands]
                known[number] = emit_operation(primitive, given, dtype, exponent)
        return known

    def _arguments(
        self, needed: list[int], row: Int, band: Band, gradient: Callable[[Band], Lanes]
    ) -> Known:
        """Those of the needed values that are arguments, for a band of one vector."""
        known: Known = {}
        for number in needed:
            if number == 0:
                (known[number],) = gradient(band).working()
            elif number in self._tables:
                (known[number],) = bands.load(self._tables[number], row, band).working()
            elif number in self._shared:
                (known[number],) = bands.load(self._shared[number], 0, band).working()
            elif number == self._column_number:
                lanes = vectors.lanes_for(band.width)
                start = vectors.spread(builder().trunc(as_word(band.start), INT32), lanes)
                known[number] = vectors.add(start, vectors.numbers(range(lanes)))
        return known

    def _reduce(self, number: int, elements: Callable[[list[int], Band], Known]) -> ir.Value:
        dtype, _, primitive, (operand,), *_ = self._values[number]
        assert primitive is not None
        combine, neutral = REDUCTIONS[primitive]
        lanes = min(_LANES, vectors.lanes_for(self.whole_row.width))
        dtype = accumulator_dtype(dtype)
        total = Total(Band(lanes, lanes, 0, lanes), dtype, neutral)
        for band in self.whole_row.split(_LANES):
            x = vectors.spread(elements([operand], band)[operand], vectors.lanes_for(band.width))
            total.include(combine, Lanes(dtype, [vectors.resized(x, band.width, lanes, neutral)]))
        (x,) = total.get().vectors
        while x.type.count > 1:
            x = combine(*vectors.halves(x))
        return x

    def _numbers_of(self, slot: Int) -> Known:
        """The values of `Level.ROW` that later ones use. Slots must come in ascending order."""
        if not self._batch:
            return {}
        with when(slot >= self._batch_start.get() + _LANES):
            self._batch_start.set(slot)
            self._compute_batch(slot)
        lane = slot - self._batch_start.get()
        return {i: vectors.to_working(x.read(lane), x.dtype) for i, x in self._batch.items()}

    def _compute_batch(self, first_slot: Int) -> None:
        """The lane of an empty slot, or of another thread's, is computed and never used."""
        tables = {i: self._tables[i] for i in self._at(Level.ROW) if i in self._tables}
        gathered = {i: Buffer.scratch(x.dtype, _LANES) for i, x in tables.items()}
        rows = gathered[self._row_number] = Buffer.scratch(np.int32, _LANES)
        for lane in loop(0, _LANES):
            row, next_row = (self._row_near(first_slot + lane + i) for i in (0, _LANES))
            rows[lane] = row
            for number, table in tables.items():
                gathered[number].write(lane, table.read(where(row.is_index_of(table.rows), row, 0)))
                table.prefetch(next_row)
        known = {i: vectors.to_working(x.read(0, _LANES), x.dtype) for i, x in gathered.items()}
        known = self._evaluate(self._batch, self._for_all_rows | known)
        for number, room in self._batch.items():
            room.write(0, vectors.to_memory(known[number], room.dtype), _LANES)
