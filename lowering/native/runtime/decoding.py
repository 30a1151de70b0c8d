"""Emitting the instructions that load a band of a table's values, whatever its codec."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from llvmlite import ir

from jaxops._base.codecs import Codec
from jaxops._base.log_codes import LEVELS, LogCodec
from jaxops._base.row_codes import RowCodec
from jaxops.lowering.native.runtime import bands, vectors
from jaxops.lowering.native.runtime.bands import Band, Lanes, Total
from jaxops.lowering.native.runtime.buffers import CACHE_LINE, Buffer
from jaxops.lowering.native.runtime.builder import INT32, WORD, Bool, Int, builder, either
from jaxops.lowering.native.runtime.pointers import call_named
from jaxops.lowering.native.runtime.processor import accumulator_bytes, has_avx512
from jaxops.lowering.native.runtime.vectors import bitcast, constant_like, resized

_REGISTER_BYTES = 64
_CODE_BYTES_AHEAD, _MOST_ROWS_AHEAD = 12 * 1024, 96
# Of a row's number, and a vector of one lane to weigh it by.
AddRow = Callable[[Int, ir.Value | None], None]


class Decoder:
    """Reads a table that holds its values as they are. Bands are of values, not of codes."""

    def __init__(self, table: Buffer) -> None:
        self._table = table

    @property
    def spare_register_bytes(self) -> int:
        """How much a loop that loads values can keep in registers."""
        return accumulator_bytes()

    def lookahead(self, width: int) -> int:
        return bands.lookahead(self._table, width)

    def prefetch(self, row: Int, band: Band) -> None:
        bands.prefetch(self._table, row, band)

    def load(self, row: Int | int, band: Band) -> Lanes:
        return bands.load(self._table, row, band)

    @contextmanager
    def summing(self, total: Total, band: Band) -> Iterator[AddRow]:
        """Gives a function that adds a row's band to ``total``, by the end of the block."""
        yield lambda row, weight: total.include(vectors.add, self.load(row, band), weight)


def decoder(table: Buffer, codec: Codec | None) -> Decoder:
    """Call this outside a kernel's loops, on what `covering_every_code` gave to `launch`."""
    if isinstance(codec, LogCodec):
        return _LogDecoder(table, cast(Buffer, codec.dictionary))
    return Decoder(table) if codec is None else _RowDecoder(table, codec)


class _RowDecoder(Decoder):
    def __init__(self, table: Buffer, codec: RowCodec) -> None:
        super().__init__(table)
        self._codec, self._float = codec, vectors.working_type(codec.scale_dtype)

    @property
    def spare_register_bytes(self) -> int:
        return accumulator_bytes() * 2 // 3

    def lookahead(self, width: int) -> int:
        """A short row takes little time, so more of them must be on their way."""
        return min(max(_CODE_BYTES_AHEAD // self._codec.row_bytes, 8), _MOST_ROWS_AHEAD)

    def prefetch(self, row: Int, band: Band) -> None:
        codec = self._codec
        start, size = self._byte_of(band.start), -(-band.width * codec.bits // 8)
        if band.width == codec.width:
            size = codec.row_bytes
        else:
            self._table.prefetch(row * codec.row_bytes + (codec.row_bytes - 1))
        bands.prefetch(self._table, row, Band(codec.row_bytes, CACHE_LINE, start, size))

    def load(self, row: Int | int, band: Band) -> Lanes:
        codec, first = self._codec, Int.of(row * self._codec.row_bytes)
        scale = self._read_float(first, codec.scale_start)
        bias = self._read_float(first, codec.bias_start)

        def value(codes: ir.Value) -> ir.Value:
            levels = vectors.convert(codes, self._float)
            levels = vectors.multiply(levels, constant_like(levels, codec.unit))
            factor, term = (vectors.spread(x, levels.type.count) for x in (scale, bias))
            return vectors.multiply_add(levels, factor, term)

        start = first + self._byte_of(band.start)
        if codec.bits == 8:
            values = [value(self._read_bytes(start, *piece)) for piece in band.pieces]
        else:
            nibbles = [self._read_nibbles(start, *piece) for piece in band.pieces]
            if has_avx512() and self._float == vectors.FLOAT32 and band.lanes == 16 < band.width:
                # The row's sixteen values fill one register, which an instruction can index.
                choices = value(_signed_nibbles(vectors.numbers(range(16))))
                values = [_choose(choices, x) for x in nibbles]
            else:
                values = [value(_signed_nibbles(x)) for x in nibbles]
        return Lanes(codec.scale_dtype, values).astype(codec.dtype)

    @contextmanager
    def summing(self, total: Total, band: Band) -> Iterator[AddRow]:
        """Codes are added times their step, and biases apart: three instructions for five."""
        codec = self._codec
        if codec.bits == 4 or codec.dtype != codec.scale_dtype or band.width <= 2 * band.lanes:
            with super().summing(total, band) as add_values:
                yield add_values
            return
        biases = Total(Band.row(1, codec.dtype), codec.dtype, 0.0)

        def add_row(row: Int, weight: ir.Value | None) -> None:
            first = row * codec.row_bytes
            scale = self._read_float(first, codec.scale_start)
            factor = scale if weight is None else vectors.multiply(scale, weight)
            step = vectors.multiply(factor, constant_like(factor, codec.unit))
            # A step may have been flushed to zero.
            is_usable = vectors.compare("!=", step, constant_like(step, 0))
            with either(Bool(builder().extract_element(is_usable, INT32(0)))) as (then, otherwise):
                with then:
                    codes = (self._read_bytes(first + band.start, *piece) for piece in band.pieces)
                    total.add_products([vectors.convert(x, self._float) for x in codes], step)
                    bias = Lanes(codec.dtype, [self._read_float(first, codec.bias_start)])
                    biases.include(vectors.add, bias, weight)
                with otherwise:
                    total.include(vectors.add, self.load(row, band), weight)

        yield add_row
        total.include_in_each_lane(vectors.add, *biases.get().vectors)

    def _byte_of(self, column: Int | int) -> Int | int:
        """A band starts at an even column."""
        return column if self._codec.bits == 8 else column >> 1

    def _read_float(self, first: Int, offset: int) -> ir.Value:
        stored = self._table.read(first, self._codec.scale_dtype.itemsize, offset)
        return builder().bitcast(stored, ir.VectorType(self._float, 1))

    def _read_past_codes(self, start: Int, offset: int, count: int, wanted: int) -> ir.Value:
        """``wanted`` bytes, of which ``count`` are codes. One load may run on into the scale."""
        fits = wanted - count <= self._codec.row_bytes - self._codec.scale_start
        return self._table.read(start, wanted if fits else count, offset)

    def _read_bytes(self, start: Int, column: int, count: int) -> ir.Value:
        codes = self._read_past_codes(start, column, count, vectors.lanes_for(count))
        return builder().sext(codes, vectors.retyped(codes, INT32))

    def _read_nibbles(self, start: Int, column: int, count: int) -> ir.Value:
        """int32, each with a code in its lowest four bits and anything above them."""
        emit, lanes = builder(), vectors.lanes_for(count)
        size = max(lanes // 2, 4)
        packed = self._read_past_codes(start, column // 2, -(-count // 2), size)
        words = emit.bitcast(packed, ir.VectorType(INT32, size // 4))
        spread = emit.shuffle_vector(words, words, vectors.numbers(i // 8 for i in range(lanes)))
        return emit.lshr(spread, vectors.numbers(4 * (i % 8) for i in range(lanes)))


def _signed_nibbles(x: ir.Value) -> ir.Value:
    unused = constant_like(x, 28)
    return builder().ashr(builder().shl(x, unused), unused)


def _choose(choices: ir.Value, nibbles: ir.Value) -> ir.Value:
    count = nibbles.type.count
    operands = [choices, resized(nibbles, count, choices.type.count)]
    found = call_named("llvm.x86.avx512.permvar.sf.512", choices.type, operands)
    return resized(found, count, count)


class _LogDecoder(Decoder):
    """With AVX-512 it keeps the dictionary in a few registers."""

    def __init__(self, table: Buffer, dictionary: Buffer) -> None:
        super().__init__(table)
        self._dictionary, self._registers = dictionary, list[ir.Value]()
        if dictionary.dtype.itemsize in (2, 4) and has_avx512():
            lanes = _REGISTER_BYTES // dictionary.dtype.itemsize
            self._registers = [dictionary.read(i, lanes) for i in range(0, LEVELS, lanes)]

    @property
    def spare_register_bytes(self) -> int:
        return accumulator_bytes() // 3

    def load(self, row: Int | int, band: Band) -> Lanes:
        codes = super().load(row, band)
        return Lanes(self._dictionary.dtype, [self._decode(x) for x in codes.vectors])

    def _decode(self, codes: ir.Value) -> ir.Value:
        dictionary = self._dictionary
        emit, bits = builder(), ir.IntType(8 * dictionary.dtype.itemsize)
        codes = emit.sext(codes, vectors.retyped(codes, bits))
        if self._registers and codes.type.count > 4:
            count, lanes = codes.type.count, self._registers[0].type.count
            found = _permute(self._registers, resized(codes, count, lanes))
            magnitudes = resized(found, count, count)
        else:
            magnitudes = _load_each(dictionary, emit.and_(codes, constant_like(codes, LEVELS - 1)))
        signs = emit.and_(codes, constant_like(codes, -(2 ** (bits.width - 1))))
        return bitcast(emit.xor(magnitudes, signs), vectors.memory_type(dictionary.dtype))


def _load_each(dictionary: Buffer, indices: ir.Value) -> ir.Value:
    emit, result = builder(), indices
    for lane in map(INT32, range(indices.type.count)):
        index = Int(emit.zext(emit.extract_element(indices, lane), WORD))
        entry = emit.bitcast(dictionary.read(index), indices.type.element)
        result = emit.insert_element(result, entry, lane)
    return result


def _permute(registers: list[ir.Value], codes: ir.Value) -> ir.Value:
    """One instruction indexes two registers by the low bits. Each further bit picks a half."""
    element, half = codes.type.element, len(registers) // 2
    if half == 1:
        name = f"llvm.x86.avx512.vpermi2var.{'hi' if element.width == 16 else 'd'}.512"
        low, high = (bitcast(x, element) for x in registers)
        return call_named(name, codes.type, [low, codes, high])
    bit = builder().and_(codes, constant_like(codes, half * codes.type.count))
    low, high = _permute(registers[:half], codes), _permute(registers[half:], codes)
    return builder().select(vectors.compare("==", bit, constant_like(bit, 0)), low, high)
