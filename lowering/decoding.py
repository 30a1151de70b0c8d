"""From the stored rows of a table to their values."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.codecs import Codec
from jaxops._base.log_codes import LEVELS, LogCodec
from jaxops._base.rows import take


def decode(rows: jax.Array, codec: Codec | None, nan_past_end: bool = True) -> jax.Array:
    if isinstance(codec, LogCodec):
        return _look_up_magnitudes(rows, codec.padded(nan_past_end).dictionary)
    return rows if codec is None else codec.decode(rows)


def _look_up_magnitudes(codes: jax.Array, dictionary: jax.Array) -> jax.Array:
    # One gather and an XOR of the sign bit: a select between two gathers is a third slower.
    width = 8 * dictionary.dtype.itemsize
    unsigned = np.dtype(f"uint{width}")
    codes = lax.bitcast_convert_type(codes, jnp.uint8)
    entries = lax.bitcast_convert_type(dictionary, unsigned)
    magnitude = take(entries, (codes & (LEVELS - 1)).astype(jnp.int32))
    sign = (codes & LEVELS).astype(unsigned) << (width - 8)
    return lax.bitcast_convert_type(magnitude ^ sign, dictionary.dtype)
