"""Row lookup, decoding on the way if the table is quantized."""

import jax
import jax.numpy as jnp

from jaxops._base.codecs import Codec
from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.rows import masked, names_row, take
from jaxops._base.target import Target
from jaxops.lowering.decoding import decode


def embedding(
    ids: jax.Array,
    table: jax.Array,
    codec: Codec | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
    target: Target,
) -> jax.Array:
    ids = saturate_to_int32(ids)
    asked = names_row(ids, padding_idx)
    rows = decode(take(table, ids), codec, nan_past_end)
    blank = masked(asked, jnp.full(rows.shape, past_end_value(rows.dtype))) if nan_past_end else 0
    return masked(asked & (ids < table.shape[0]), rows, blank)
