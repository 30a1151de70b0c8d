"""The format of log-quantized data: a sign bit, and seven bits that index a dictionary."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.dtypes import accumulator, missing
from jaxops._base.rows import take

LEVELS = 128


def padded(dictionary: jax.Array, nan_past_end: bool) -> jax.Array:
    """The dictionary lengthened to `LEVELS` entries, with NaN or zeros, for any code to index."""
    fill = missing(dictionary.dtype) if nan_past_end else np.zeros((), dictionary.dtype)
    return lax.pad(dictionary, fill, [(0, LEVELS - dictionary.shape[0], 0)])


def decode(codes: jax.Array, dictionary: jax.Array) -> jax.Array:
    """Decode in plain JAX, from which the operators take their derivatives in the dictionary.

    A narrow dictionary is widened first, so that the gradient of an entry is summed in float32.
    """
    entries = padded(dictionary, nan_past_end=False).astype(accumulator(dictionary.dtype))
    magnitude = take(entries, codes.astype(jnp.int32) & jnp.int32(LEVELS - 1))
    return jnp.where(codes < 0, -magnitude, magnitude).astype(dictionary.dtype)
