"""The format of log-quantized data: a sign bit, and seven bits that index a dictionary."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._base.dtypes import accumulator_dtype, past_end_value
from jaxops._base.rows import take

LEVELS = 128


def padded_dictionary(dictionary: jax.Array, nan_past_end: bool) -> jax.Array:
    """The dictionary lengthened to `LEVELS` entries, with NaN or zeros, for any code to index."""
    fill = past_end_value(dictionary.dtype) if nan_past_end else np.zeros((), dictionary.dtype)
    return lax.pad(dictionary, fill, [(0, LEVELS - dictionary.shape[0], 0)])


def decode(codes: jax.Array, dictionary: jax.Array) -> jax.Array:
    """Decode in plain JAX, from which the operators take their derivatives in the dictionary.

    A narrow dictionary is widened first, so that the gradient of an entry is summed in float32.
    """
    entries = padded_dictionary(dictionary, nan_past_end=False).astype(
        accumulator_dtype(dictionary.dtype)
    )
    magnitude = take(entries, codes.astype(jnp.int32) & jnp.int32(LEVELS - 1))
    return jnp.where(codes < 0, -magnitude, magnitude).astype(dictionary.dtype)
