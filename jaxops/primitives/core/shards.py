"""Row numbers as one shard of a row-split table sees them. Call these inside ``shard_map``."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.rows import names_row
from jaxops._jax.sharding import MeshAxes


def local_rows(rows: jax.Array, height: int, axis: MeshAxes) -> jax.Array:
    """Rows counted from the start of this shard of ``height`` rows. Their order is kept."""
    return rows if axis is None else jnp.maximum(rows, -1) - lax.axis_index(axis) * height


def local_ids(ids: jax.Array, height: int, axis: MeshAxes, padding_idx: int) -> jax.Array:
    """Ids for this shard, or -1. The last shard keeps those past the end, and reads their NaN."""
    ids = saturate_to_int32(ids)
    ids = local_rows(jnp.where(names_row(ids, padding_idx), ids, -1), height, axis)
    if axis is None:
        return ids
    is_last = lax.axis_index(axis) == lax.axis_size(axis) - 1
    return jnp.where((ids < height) | is_last, ids, -1)


def combine(partial: jax.Array, axis: MeshAxes) -> jax.Array:
    """The sum of what each shard found."""
    return partial if axis is None else lax.psum(partial, axis).astype(partial.dtype)
