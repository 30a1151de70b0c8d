"""Emitting the instructions that decode a vector of log-quantized codes."""

from llvmlite import ir

from jaxops._base.log_codes import LEVELS
from jaxops.lowering.native.runtime import vectors
from jaxops.lowering.native.runtime.buffers import Memory, bits_type
from jaxops.lowering.native.runtime.pointers import WORD
from jaxops.lowering.native.runtime.processor import has_x86_feature
from jaxops.lowering.native.runtime.vectors import INT32, constant_like, retyped

_REGISTER_BITS = 512


def decode(dictionary: Memory, codes: ir.Value) -> ir.Value:
    """The values of the codes in memory form, given a dictionary of all 128 magnitudes."""
    builder, element = dictionary.builder, bits_type(dictionary.dtype)
    dictionary.check(WORD(LEVELS - 1), dictionary.size)
    codes = builder.zext(codes, retyped(codes, element))
    indices = builder.and_(codes, constant_like(codes, LEVELS - 1))
    fills_registers = (
        element.width in (16, 32) and element.width * codes.type.count >= _REGISTER_BITS
    )
    look_up = _permute if fills_registers and has_x86_feature("avx512bw") else _load_each
    signs = builder.shl(builder.xor(codes, indices), constant_like(codes, element.width - 8))
    return builder.xor(look_up(dictionary, indices), signs)


def _load_each(dictionary: Memory, indices: ir.Value) -> ir.Value:
    builder, result = dictionary.builder, indices
    for lane in map(INT32, range(indices.type.count)):
        index = builder.zext(builder.extract_element(indices, lane), WORD)
        result = builder.insert_element(result, builder.load(dictionary.pointer(index)), lane)
    return result


def _permute(dictionary: Memory, indices: ir.Value) -> ir.Value:
    """With AVX-512 the dictionary fits in a few registers, and one instruction indexes two."""
    builder, element = dictionary.builder, indices.type.element
    lanes = _REGISTER_BITS // element.width
    register = ir.VectorType(element, lanes)
    name = f"x86.avx512.vpermi2var.{'hi' if element.width == 16 else 'd'}.512"
    pointers = (dictionary.pointer(WORD(first)) for first in range(0, LEVELS, lanes))
    entries = [builder.load(builder.bitcast(x, register.as_pointer()), align=1) for x in pointers]

    def one_register(indices: ir.Value) -> ir.Value:
        found = None
        for first in range(0, len(entries), 2):
            pair = vectors.call_intrinsic(
                builder, name, register, [entries[first], indices, entries[first + 1]]
            )
            reaches_pair = builder.icmp_unsigned(
                ">=", indices, constant_like(indices, first * lanes)
            )
            found = pair if found is None else builder.select(reaches_pair, pair, found)
        return found

    def by_halves(indices: ir.Value) -> ir.Value:
        if indices.type.count == lanes:
            return one_register(indices)
        low, high = map(by_halves, vectors.halves(builder, indices))
        return builder.shuffle_vector(low, high, vectors.numbers(0, indices.type.count))

    return by_halves(indices)
