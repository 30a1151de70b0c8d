"""Pooling each sequence of a ragged array."""

from collections.abc import Callable
from functools import partial

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base import checks
from jaxops._base.pooling import pool_sequences
from jaxops._jax.sharding import per_shard, result_type, spec
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA


def _sequence_pool_abstract_eval(x: ShapedArray, offsets: ShapedArray, *, mode: str) -> ShapedArray:
    checks.check_offsets("sequence_pool", offsets)
    checks.check_poolable("sequence_pool", x.dtype, mode)
    shape = (offsets.size - 1, *x.shape[1:])
    return result_type(x, shape, x.dtype, (None, *spec(x)[1:]), beside=offsets)


def _sequence_pool_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    x: jax.Array,
    offsets: jax.Array,
    *,
    mode: str,
) -> jax.Array | None:
    """Each shard pools its own columns. Sequences that cross shards are left to XLA."""
    if spec(x)[0] is not None:
        return None
    columns = P(*spec(x))
    return per_shard(partial(local, mode=mode), mesh, (columns, P()), columns)(x, offsets)


sequence_pool_p = define(
    "sequence_pool",
    abstract_eval=_sequence_pool_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    reference=pool_sequences,
    shard=_sequence_pool_shard_rule,
)
