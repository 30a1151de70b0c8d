"""Looking rows up and pooling them."""

from typing import Any

import jax

from jaxops._base.log_codes import padded
from jaxops._base.ragged import Bags
from jaxops.kernels_gpu.pooling import pool
from jaxops.kernels_gpu.runtime.pallas import FLOATS, INTEGERS

DTYPES = FLOATS | INTEGERS


def refusal(
    ids: Any, table: Any, offsets: Any, weights: Any, dictionary: Any, **params: Any
) -> str | None:
    rows = table if dictionary is None else dictionary
    return None if rows.dtype.name in FLOATS else "the kernel does not pool integers"


def embedding_bag(
    ids: jax.Array,
    table: jax.Array,
    offsets: jax.Array | None,
    weights: jax.Array | None,
    dictionary: jax.Array | None,
    *,
    mode: str,
    padding_idx: int,
    interpret: bool,
) -> jax.Array:
    ids, offsets, _ = Bags.of(ids, offsets, padding_idx)
    weights = None if weights is None else weights.ravel()
    entries = None if dictionary is None else padded(dictionary, nan_past_end=True)
    return pool("embedding_bag", table, offsets, ids, weights, entries, mode, interpret)
