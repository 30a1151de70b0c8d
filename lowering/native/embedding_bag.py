"""Looking rows up and pooling them."""

import jax

from jaxops._base.codecs import Codec, decoded_type
from jaxops._base.target import Target
from jaxops.lowering.native.pooling import pool
from jaxops.lowering.native.runtime.processor import float_refusal


def refusal(
    ids: jax.Array,
    table: jax.Array,
    offsets: object,
    weights: object,
    codec: Codec | None,
    **_: object,
) -> str | None:
    return float_refusal(decoded_type(table, codec).dtype)


def embedding_bag(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: Codec | None,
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
        codec=codec,
        padding_idx=padding_idx,
    )
