"""Row lookup, decoding on the way if the table is quantized."""

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import past_end_value, saturate_to_int32
from jaxops._base.rows import masked, names_row, take
from jaxops._base.target import Target
from jaxops.lowering.dequantize_log import dequantize_log


def embedding(
    ids: jax.Array,
    table: jax.Array,
    dictionary: jax.Array | None,
    *,
    padding_idx: int,
    nan_past_end: bool,
    target: Target,
) -> jax.Array:
    ids = saturate_to_int32(ids)
    asked = names_row(ids, padding_idx)
    rows = take(table, ids)
    if dictionary is not None:
        rows = dequantize_log(rows, dictionary, nan_past_end=nan_past_end, target=target)
    blank = masked(asked, jnp.full(rows.shape, past_end_value(rows.dtype))) if nan_past_end else 0
    return masked(asked & (ids < table.shape[0]), rows, blank)
