"""The format of log-quantized data: a sign bit, and seven bits that index a dictionary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxops._base.dtypes import accumulator_dtype, past_end_value
from jaxops._base.rows import take

LEVELS = 128


class LogCodec(NamedTuple):
    """The codec of int8 codes that have the shape of their values."""

    dictionary: jax.Array

    def check(self, op: str, codes: ShapedArray) -> None:
        dtype, shape = self.dictionary.dtype, self.dictionary.shape
        if codes.dtype != jnp.int8:
            raise TypeError(f"{op}: the codes must be int8, got {codes.dtype}")
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"{op}: dict must be floating, got {dtype}")
        if len(shape) != 1 or shape[0] > LEVELS:
            raise ValueError(
                f"{op}: dict must be a vector of at most {LEVELS} entries, got shape {shape}"
            )

    def decoded_type(self, codes: ShapedArray) -> ShapedArray:
        return codes.update(dtype=self.dictionary.dtype, weak_type=False)

    def padded(self, nan_past_end: bool) -> "LogCodec":
        """With the dictionary lengthened to `LEVELS` entries, by NaN or zeros."""
        dtype = self.dictionary.dtype
        fill = past_end_value(dtype) if nan_past_end else np.zeros((), dtype)
        return LogCodec(lax.pad(self.dictionary, fill, [(0, LEVELS - self.dictionary.size, 0)]))

    def decode(self, codes: jax.Array) -> jax.Array:
        """In plain JAX, from which the operators take their derivatives in the dictionary.

        A narrow dictionary is widened first, so that an entry's gradient is summed in float32.
        """
        dtype = self.dictionary.dtype
        entries = self.padded(nan_past_end=False).dictionary.astype(accumulator_dtype(dtype))
        magnitude = take(entries, codes.astype(jnp.int32) & jnp.int32(LEVELS - 1))
        return jnp.where(codes < 0, -magnitude, magnitude).astype(dtype)
