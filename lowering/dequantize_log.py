"""Decoding sign-and-magnitude codes through a dictionary."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.lowering.numerics import accumulator, missing
from jaxops.lowering.rows import take
from jaxops.lowering.target import Target

LEVELS = 128


def padded(dictionary: jax.Array, nan_past_end: bool) -> jax.Array:
    """The dictionary with an entry for every magnitude."""
    fill = missing(dictionary.dtype) if nan_past_end else np.zeros((), dictionary.dtype)
    return lax.pad(dictionary, fill, [(0, LEVELS - dictionary.shape[0], 0)])


def dequantize_log(
    codes: jax.Array, dictionary: jax.Array, *, nan_past_end: bool, target: Target
) -> jax.Array:
    # One gather and an XOR of the sign bit: a select between two gathers is a third slower.
    width = 8 * dictionary.dtype.itemsize
    unsigned = np.dtype(f"uint{width}")
    codes = lax.bitcast_convert_type(codes, jnp.uint8)
    entries = lax.bitcast_convert_type(padded(dictionary, nan_past_end), unsigned)
    magnitude = take(entries, (codes & (LEVELS - 1)).astype(jnp.int32))
    sign = (codes & LEVELS).astype(unsigned) << (width - 8)
    return lax.bitcast_convert_type(magnitude ^ sign, dictionary.dtype)


def decode(codes: jax.Array, dictionary: jax.Array) -> jax.Array:
    """The differentiable form, linear in the dictionary, whose gradient is summed in float32."""
    entries = padded(dictionary, nan_past_end=False).astype(accumulator(dictionary.dtype))
    magnitude = take(entries, codes.astype(jnp.int32) & jnp.int32(LEVELS - 1))
    return jnp.where(codes < 0, -magnitude, magnitude).astype(dictionary.dtype)
