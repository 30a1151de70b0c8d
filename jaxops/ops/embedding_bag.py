"""Looking up bags of rows and pooling each bag into one row."""

import warnings
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.dtypes import integer_sum_dtype, saturate_to_int32
from jaxops._base.rows import names_row
from jaxops._frontend.arguments import as_array, as_ids
from jaxops._frontend.input_types import ArrayInput, IntegerInput
from jaxops._jax import sharding
from jaxops._jax.shapes import Dim
from jaxops.ops._sharded_bags import pool_bags
from jaxops.primitives.embedding import embedding_p
from jaxops.tables.weights import TableInput, as_table
from jaxops.tensor.dense_tensor import DenseTensor
from jaxops.tensor.lod import as_offsets, is_known

_MODES = ("sum", "mean", "sqrtn", "max")


def embedding_bag(
    ids: IntegerInput | DenseTensor,
    weight: TableInput,
    offsets: IntegerInput | None = None,
    *,
    mode: str = "sum",
    per_sample_weights: ArrayInput | DenseTensor | None = None,
    padding_idx: SupportsIndex | None = -1,
    include_last_offset: bool = True,
) -> jax.Array:
    """Look up each bag of ids and pool its rows.

    Padding and negative ids are not counted, and an empty bag gives zeros. An id past the table
    is treated as in `embedding`, so a traced one makes its bag NaN (zero from an integer table).
    So does a traced offset that falls or is past the ids, for the bags on both sides of it.

    Floats are summed in float32 or wider. Integers that are summed or weighed give the widest
    integers that JAX has, as from ``jnp.sum``. The result is differentiable in the weights,
    and in the table or the ``dict`` of a `LogQuantized`.

    Args:
        ids: Of shape ``(bags, length)``, or ``(n,)`` or ``(n, 1)`` with ``offsets``. A
            `DenseTensor` with a LoD brings its last level as the offsets.
        weight: The table, as for `embedding`.
        offsets: ``bags + 1`` positions, from 0 up. Ids past the last one are ignored. That warns
            if nothing is traced and one of them is neither negative nor padding.
        mode: ``"sum"``, ``"mean"``, ``"sqrtn"`` (the sum over the root of the count) or ``"max"``
            (whose gradient goes to the first maximum).
        per_sample_weights: A factor for each id's row, applied before pooling. The mean still
            divides by the count.
        padding_idx: As for `embedding`.
        include_last_offset: If False, as is PyTorch's default, ``offsets`` has only the start of
            each bag, and the last bag runs to the end of the ids. It has no effect on a LoD.

    Returns:
        An array of shape ``(bags, *weight.shape[1:])``, even if ``ids`` is a `DenseTensor`.

    Raises:
        IndexError: As for `embedding`.
        TypeError: If the ids or offsets are not integers, or the mode does not suit the table's
            dtype, as with the mean of integers.
        ValueError: If the mode is unknown, ``ids`` has the wrong rank, the weights lack its shape,
            or offsets that are not traced do not rise from 0 to at most the number of ids.

    Example:
        >>> jaxops.embedding_bag([0, 1, 3], jnp.arange(4.0), [0, 2, 2, 3], mode="mean")
        Array([0.5, 0. , 3. ], dtype=float32)
        >>> jaxops.embedding_bag([0, 1, 3], jnp.arange(4.0), [0, 2], include_last_offset=False)
        Array([1., 3.], dtype=float32)
    """
    op = "embedding_bag"
    if mode not in _MODES:
        raise ValueError(f"{op}: mode must be one of {_MODES}, got {mode!r}")
    table, codec, padding_idx = as_table(op, weight, padding_idx)
    lod = ids.lod if isinstance(ids, DenseTensor) else ()
    ids = as_ids(op, "ids", ids, table.shape[0])
    weights = per_sample_weights
    weights = None if weights is None else as_array(op, "per_sample_weights", weights)
    if (offsets is not None or lod) and ids.shape[1:] == (1,):  # as Paddle keeps its ids
        if weights is not None and weights.shape == ids.shape:
            weights = weights.reshape(ids.size)
        ids = ids.reshape(ids.size)
    if offsets is None:
        offsets = as_offsets(op, "offsets", lod[-1], ids.size, exact=False) if lod else None
    elif include_last_offset:
        offsets = sharding.unsplit(as_offsets(op, "offsets", offsets, ids.size, exact=False))
        _warn_of_ids_left_out(ids, offsets, padding_idx)
    else:
        offsets = _with_last_offset(op, offsets, ids.size)
    if codec is None and (dtype := _pooled_dtype(table, weights, mode)) != table.dtype:
        ids, table = _widened_rows(ids, table, dtype, padding_idx)
        padding_idx = -1
    return pool_bags(ids, table, offsets, weights, codec, mode=mode, padding_idx=padding_idx)


def _pooled_dtype(table: jax.Array, weights: jax.Array | None, mode: str) -> np.dtype:
    if weights is None:
        return integer_sum_dtype(table.dtype) if mode == "sum" else table.dtype
    return integer_sum_dtype(table.dtype, signed=jnp.issubdtype(weights.dtype, jnp.signedinteger))


def _widened_rows(
    ids: jax.Array, table: jax.Array, dtype: np.dtype, padding_idx: int
) -> tuple[jax.Array, jax.Array]:
    """Ids into a table of ``dtype`` that has a row for each id, and that table."""
    ids = saturate_to_int32(sharding.unsplit(jnp.asarray(ids), ids.ndim))
    rows = embedding_p(ids.ravel(), table, None, padding_idx=-1, nan_past_end=True)
    positions = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
    positions = jnp.where(ids < table.shape[0], positions, ids.size)
    return jnp.where(names_row(ids, padding_idx), positions, -1), rows.astype(dtype)


def _with_last_offset(op: str, starts: IntegerInput, total: Dim) -> jax.Array:
    """Offsets, from the start of each bag."""
    array = as_ids(op, "offsets", starts)
    if array.ndim != 1:
        raise ValueError(f"{op}: offsets must be a vector, got shape {array.shape}")
    if array.size != 0:
        as_offsets(op, "offsets", starts, total, exact=False)
    return jnp.pad(sharding.unsplit(saturate_to_int32(array)), (0, 1), constant_values=total)


def _warn_of_ids_left_out(ids: jax.Array, offsets: jax.Array, padding_idx: int) -> None:
    """PyTorch's default offsets would otherwise lose the last bag without a word."""
    if not (is_known(ids) and is_known(offsets)) or ids.ndim != 1:
        return
    end = int(np.asarray(offsets)[-1])
    if end == ids.size:
        return
    rest = np.asarray(ids)[end:]
    if ((rest >= 0) & (rest != padding_idx)).any():
        warnings.warn(
            f"embedding_bag: the offsets end at {end}, which leaves out {rest.size} of the "
            f"{ids.size} ids. If they are the start of each bag, as in PyTorch, pass "
            "include_last_offset=False. If those ids are filler, make them negative.",
            stacklevel=3,
        )
