"""How the stored rows of a quantized table stand for values.

A codec is an operand of a lookup, beside the stored rows, and None if those are the values
themselves. It is a pytree. Each back end has one decoder, in its ``decoding.py``.
"""

from typing import TypeAlias

import jax
from jax.core import ShapedArray

from jaxops._base.log_codes import LogCodec
from jaxops._base.row_codes import RowCodec
from jaxops._jax.sharding import aval

Codec: TypeAlias = LogCodec | RowCodec


def check_codes(op: str, table: ShapedArray, codec: Codec | None) -> None:
    if codec is not None:
        codec.check(op, table)


def decoded_type(table: jax.Array | ShapedArray, codec: Codec | None) -> ShapedArray:
    """The shape, dtype and sharding of the table that the stored rows stand for."""
    return aval(table) if codec is None else codec.decoded_type(aval(table))


def covering_every_code(codec: Codec | None, nan_past_end: bool) -> Codec | None:
    """The codec as decoders take it. A code that had no value now reads NaN, or else zero."""
    return codec.padded(nan_past_end) if isinstance(codec, LogCodec) else codec
