"""What a kernel does with a band: up to 64 neighbouring columns of a row, held in registers.

A kernel walks a row with ``for column in range(0, x.width, banding.lanes)``, and names each band
by ``band = band_at(column)``, where ``band_at`` comes from `band_maker`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from jaxops._base.dtypes import accumulator_dtype
from jaxops.lowering.native.runtime import decoding, vectors
from jaxops.lowering.native.runtime.buffers import Memory, bits_type
from jaxops.lowering.native.runtime.pointers import WORD, emits
from jaxops.lowering.native.runtime.vectors import Banding


class BandType(types.Type):
    """Numba's type for the place of a band. Its value is the first column."""

    def __init__(self, banding: Banding) -> None:
        self.banding = banding
        super().__init__(f"Band{tuple(banding)}")


class LanesType(types.Type):
    """Numba's type for the elements of a band, which it holds in memory form."""

    def __init__(self, dtype: np.dtype, count: int) -> None:
        self.element, self.count = dtype, count
        super().__init__(f"Lanes({dtype.name}, {count})")


@register_model(BandType)
class _BandModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: BandType) -> None:
        super().__init__(manager, kind, WORD)


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, ir.VectorType(bits_type(kind.element), kind.count))


@functools.cache
def band_maker(banding: Banding) -> Callable[[int], Any]:
    """The function from a column to the band that starts there."""

    @intrinsic
    def band_at(_: Any, column: Any) -> Any:
        return emits(BandType(banding)(types.int64), lambda context, builder, column: column)

    return band_at


@intrinsic
def load(_: Any, buffer: Any, row: Any, band: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, x: Any, row: Any, column: Any) -> ir.Value:
        return vectors.load(Memory.of(context, builder, buffer, x), row, column, band.banding)

    return emits(LanesType(buffer.element, band.banding.lanes)(buffer, types.int64, band), emit)


@intrinsic
def store(_: Any, buffer: Any, row: Any, band: Any, lanes: Any) -> Any:
    """Write the lanes bit for bit if they have the buffer's dtype, and round them if not."""

    def emit(context: Any, builder: ir.IRBuilder, x: Any, row: Any, column: Any, bits: Any) -> None:
        if lanes.element != buffer.element:
            working = vectors.to_working(builder, bits, lanes.element)
            bits = vectors.to_memory(builder, working, buffer.element)
        vectors.store(Memory.of(context, builder, buffer, x), row, column, band.banding, bits)

    return emits(types.void(buffer, types.int64, band, lanes), emit)


@intrinsic
def repeat(_: Any, buffer: Any, index: Any, band: Any) -> Any:
    """``buffer[index]`` in every lane."""
    count = band.banding.lanes

    def emit(context: Any, builder: ir.IRBuilder, x: Any, index: Any, column: Any) -> ir.Value:
        element = builder.load(Memory.of(context, builder, buffer, x).pointer(index))
        return vectors.spread(builder, element, count)

    return emits(LanesType(buffer.element, count)(buffer, types.int64, band), emit)


@intrinsic
def filled(_: Any, buffer: Any, band: Any, number: Any) -> Any:
    """A number in every lane, in the dtype in which the buffer's elements are summed."""
    result = LanesType(accumulator_dtype(buffer.element), band.banding.lanes)

    def emit(context: Any, builder: ir.IRBuilder, x: Any, column: Any, number: Any) -> ir.Value:
        bits = vectors.to_memory(builder, vectors.spread(builder, number, 1), result.element)
        return vectors.spread(builder, bits, result.count)

    return emits(result(buffer, band, types.float64), emit)


@intrinsic
def decode(_: Any, lanes: Any, dictionary: Any) -> Any:
    """The values of log-quantized codes, or the lanes as they are if the dictionary is None."""
    if dictionary == types.none:
        return emits(lanes(lanes, dictionary), lambda context, builder, bits, _: bits)

    def emit(context: Any, builder: ir.IRBuilder, codes: Any, entries: Any) -> ir.Value:
        return decoding.decode(Memory.of(context, builder, dictionary, entries), codes)

    return emits(LanesType(dictionary.element, lanes.count)(lanes, dictionary), emit)


def _arithmetic(operation: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Any:
    """A function of two lanes of floats, done in the dtype in which the first is summed."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        result = LanesType(accumulator_dtype(left.element), left.count)

        def emit(context: Any, builder: ir.IRBuilder, x: Any, y: Any) -> ir.Value:
            x = vectors.to_working(builder, x, left.element)
            y = vectors.convert(
                builder, vectors.to_working(builder, y, right.element), x.type.element
            )
            return vectors.to_memory(builder, operation(builder, x, y), result.element)

        return emits(result(left, right), emit)

    return apply


add = _arithmetic(ir.IRBuilder.fadd)
multiply = _arithmetic(ir.IRBuilder.fmul)
divide = _arithmetic(ir.IRBuilder.fdiv)
maximum = _arithmetic(lambda builder, x, y: vectors.extreme(builder, ">", x, y))
