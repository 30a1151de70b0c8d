"""Decoding log-quantized codes."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.log_codes import LEVELS, padded_dictionary
from jaxops.kernels_gpu.runtime.launch import launch
from jaxops.kernels_gpu.runtime.program import FLOATS, Program, Ref, Route, position_dtype
from jaxops.kernels_gpu.runtime.tiles import Tiling

DTYPES = FLOATS | {"int8"}


def decode(program: Program, codes: jax.Array, dictionary: Ref) -> jax.Array:
    """Decode a tile through a dictionary of all 128 entries, which stays in the L1 cache."""
    codes = codes.astype(jnp.int32)
    magnitude = program.load(dictionary, (codes & (LEVELS - 1),), True)
    # Triton negates by subtracting from zero, which would lose the sign of -0.0.
    width = 8 * magnitude.dtype.itemsize
    bits = lax.bitcast_convert_type(magnitude, f"int{width}")
    flipped = bits ^ jnp.asarray(-(2 ** (width - 1)), bits.dtype)
    return lax.bitcast_convert_type(jnp.where(codes < 0, flipped, bits), magnitude.dtype)


def dequantize_log(
    codes: jax.Array, dictionary: jax.Array, *, nan_past_end: bool, route: Route
) -> jax.Array:
    tiling = Tiling.of(1, codes.size)

    def kernel(program: Program, inputs: tuple[Ref, Ref], out: Ref) -> None:
        where = tiling.column_numbers(program.number, position_dtype(codes.size))
        inside = where < codes.size
        found = program.load(inputs[0], (where,), inside)
        program.store(out, (where,), decode(program, found, inputs[1]), inside)

    inputs = (codes.ravel(), padded_dictionary(dictionary, nan_past_end))
    out = jax.ShapeDtypeStruct((codes.size,), dictionary.dtype)
    (flat,) = launch("dequantize_log", kernel, tiling.programs, inputs, [out], route=route)
    return flat.reshape(codes.shape)
