"""Emitting the instructions that decode log-quantized codes."""

from llvmlite import ir

from jaxops._base.log_codes import LEVELS
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.bands import Lanes
from jaxops.lowering.native.runtime.buffers import Buffer
from jaxops.lowering.native.runtime.builder import INT32, WORD, Int, builder
from jaxops.lowering.native.runtime.pointers import call_named
from jaxops.lowering.native.runtime.processor import has_avx512
from jaxops.lowering.native.runtime.vectors import bitcast, constant_like, resized

_REGISTER_BYTES = 64


class Decoder:
    """From codes to their values, given all 128 magnitudes. Without those it changes nothing.

    Make it outside the kernel's loops. With AVX-512 it keeps the dictionary in a few registers.
    """

    def __init__(self, dictionary: Buffer | None) -> None:
        self._dictionary, self._registers = dictionary, list[ir.Value]()
        if dictionary is not None and dictionary.dtype.itemsize in (2, 4) and has_avx512():
            lanes = _REGISTER_BYTES // dictionary.dtype.itemsize
            self._registers = [dictionary.read(i, lanes) for i in range(0, LEVELS, lanes)]

    def __call__(self, codes: Lanes) -> Lanes:
        if (dictionary := self._dictionary) is None:
            return codes
        return Lanes(dictionary.dtype, [self._decode(dictionary, x) for x in codes.vectors])

    def _decode(self, dictionary: Buffer, codes: ir.Value) -> ir.Value:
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
