"""Looking rows up and pooling them."""

import jax

from jaxops._base.codecs import Codec, decoded_type
from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.ragged import marked_offsets
from jaxops.kernels_gpu.pooling import pool
from jaxops.kernels_gpu.runtime.program import FLOATS, INTEGERS, Route
from jaxops.kernels_gpu.runtime.tiles import count_refusal

DTYPES = FLOATS | INTEGERS


def refusal(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: Codec | None,
    **params: object,
) -> str | None:
    if decoded_type(table, codec).dtype.name not in FLOATS:
        return "the kernel does not pool integers"
    return count_refusal(ids.size)


def embedding_bag(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    codec: Codec | None,
    *,
    mode: str,
    padding_idx: int,
    route: Route,
) -> jax.Array:
    return pool(
        "embedding_bag",
        table,
        None if offsets is None else marked_offsets(offsets, ids.size),
        ids=saturate_to_int32(ids),
        weights=weights,
        codec=codec,
        padding_idx=padding_idx,
        mode=mode,
        route=route,
    )
