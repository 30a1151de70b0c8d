"""Decoding log-quantized codes."""

import jax

from jaxops._base.log_codes import LogCodec
from jaxops._base.target import Target
from jaxops.lowering.decoding import decode


def dequantize_log(
    codes: jax.Array, codec: LogCodec, *, nan_past_end: bool, target: Target
) -> jax.Array:
    return decode(codes, codec, nan_past_end)
