"""Loading a tile of a table's values, whatever its codec."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.codecs import Codec
from jaxops._base.log_codes import LEVELS, LogCodec
from jaxops._base.row_codes import RowCodec
from jaxops.kernels_gpu.runtime.program import Index, Program, Ref


def load_values(
    program: Program, table: Ref, codec: Codec | None, index: Index, mask: jax.Array
) -> jax.Array:
    """The values at ``index``, and anything in the rows where ``mask`` fails or past their end.

    Args:
        program: The running kernel.
        table: The stored matrix, or a vector of log codes.
        codec: From `covering_every_code`, with a ref for each array.
        index: Of values, not of bytes. The columns come last.
        mask: Which rows exist.
    """
    if isinstance(codec, RowCodec):
        return _load_scaled(program, table, codec, index, mask)
    tile = program.load(table, index, mask & (index[-1] < table.shape[-1]))
    if isinstance(codec, LogCodec):
        return _look_up_magnitudes(program, tile, codec.dictionary)
    return tile


def _look_up_magnitudes(program: Program, codes: jax.Array, dictionary: Ref) -> jax.Array:
    """The dictionary stays in the L1 cache."""
    codes = codes.astype(jnp.int32)
    magnitude = program.load(dictionary, (codes & (LEVELS - 1),), True)
    # Triton negates by subtracting from zero, which would lose the sign of -0.0.
    width = 8 * magnitude.dtype.itemsize
    bits = lax.bitcast_convert_type(magnitude, f"int{width}")
    flipped = bits ^ jnp.asarray(-(2 ** (width - 1)), bits.dtype)
    return lax.bitcast_convert_type(jnp.where(codes < 0, flipped, bits), magnitude.dtype)


def _load_scaled(
    program: Program, table: Ref, codec: RowCodec, index: Index, mask: jax.Array
) -> jax.Array:
    rows, columns = index

    def read_byte(column: int) -> jax.Array:
        return program.load(table, (rows, jnp.full((1, 1), column, jnp.int32)), mask)

    scale = codec.read_float(read_byte, codec.scale_start)
    bias = codec.read_float(read_byte, codec.bias_start)
    byte = columns if codec.bits == 8 else lax.shift_right_logical(columns, jnp.int32(1))
    codes = program.load(table, (rows, byte), mask & (columns < codec.width)).astype(jnp.int32)
    if codec.bits == 4:
        codes = lax.shift_right_logical(codes, jnp.broadcast_to(4 * (columns & 1), codes.shape))
    return codec.values(codes, scale, bias)
