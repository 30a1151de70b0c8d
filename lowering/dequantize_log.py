"""Decoding sign-and-magnitude codes through a dictionary."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.log_codes import LEVELS, padded_dictionary
from jaxops._base.rows import take
from jaxops._base.target import Target


def dequantize_log(
    codes: jax.Array, dictionary: jax.Array, *, nan_past_end: bool, target: Target
) -> jax.Array:
    # One gather and an XOR of the sign bit: a select between two gathers is a third slower.
    width = 8 * dictionary.dtype.itemsize
    unsigned = np.dtype(f"uint{width}")
    codes = lax.bitcast_convert_type(codes, jnp.uint8)
    entries = lax.bitcast_convert_type(padded_dictionary(dictionary, nan_past_end), unsigned)
    magnitude = take(entries, (codes & (LEVELS - 1)).astype(jnp.int32))
    sign = (codes & LEVELS).astype(unsigned) << (width - 8)
    return lax.bitcast_convert_type(magnitude ^ sign, dictionary.dtype)
