"""Decoding log-quantized codes."""

import jax

from jaxops._base.log_codes import LogCodec
from jaxops.kernels_gpu.decoding import load_values
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, Program, Ref, Route, position_dtype
from jaxops.kernels_gpu.runtime.tiles import Tiling

DTYPES = FLOATS | {"int8"}


def dequantize_log(
    codes: jax.Array, codec: LogCodec, *, nan_past_end: bool, route: Route
) -> jax.Array:
    tiling = Tiling.of(1, codes.size)

    def kernel(program: Program, inputs: tuple[Ref, LogCodec], out: Ref) -> None:
        where = tiling.column_numbers(program.number, position_dtype(codes.size))
        inside = where < codes.size
        program.store(out, (where,), load_values(program, *inputs, (where,), inside), inside)

    inputs = (codes.ravel(), codec.padded(nan_past_end))
    out = jax.ShapeDtypeStruct((codes.size,), codec.dictionary.dtype)
    (flat,) = launch("dequantize_log", kernel, tiling.programs, inputs, [out], route=route)
    return flat.reshape(codes.shape)
