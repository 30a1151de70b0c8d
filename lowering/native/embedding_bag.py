"""Looking rows up and pooling them."""

import jax

from jaxops._base.log_codes import padded_dictionary
from jaxops._base.target import Target
from jaxops.lowering.native.pooling import pool
from jaxops.lowering.native.runtime.processor import float_refusal


def refusal(
    ids: jax.Array,
    table: jax.Array,
    offsets: object,
    weights: object,
    dictionary: jax.Array | None,
    **_: object,
) -> str | None:
    return float_refusal((table if dictionary is None else dictionary).dtype)


def embedding_bag(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    dictionary: jax.Array | None,
    *,
    mode: str,
    padding_idx: int,
    target: Target,
) -> jax.Array:
    return pool(
        table,
        offsets,
        mode=mode,
        target=target,
        ids=ids,
        weights=weights,
        entries=None if dictionary is None else padded_dictionary(dictionary, nan_past_end=True),
        padding_idx=padding_idx,
    )
