"""Looking up bags of rows and pooling each bag into one row."""

from typing import SupportsIndex

import jax

from jaxops._frontend.arguments import as_array, as_ids
from jaxops._frontend.input_types import ArrayInput, IntegerInput
from jaxops._frontend.lod import as_offsets
from jaxops.dense_tensor import DenseTensor, elements_of
from jaxops.ops._tables import TableInput, as_table
from jaxops.primitives.embedding_bag import embedding_bag_p

_MODES = ("sum", "mean", "sqrtn", "max")


def embedding_bag(
    ids: IntegerInput | DenseTensor,
    weight: TableInput,
    offsets: IntegerInput | None = None,
    *,
    mode: str = "sum",
    per_sample_weights: ArrayInput | DenseTensor | None = None,
    padding_idx: SupportsIndex | None = -1,
) -> jax.Array:
    """Look up each bag of ids and pool its rows.

    Padding and negative ids are not counted, and an empty bag gives zeros. An id past the table
    is treated as in `embedding`, so a traced one makes its bag NaN. Sums are in float32 or wider.
    The result is differentiable in the table, its dictionary and the weights.

    Args:
        ids: Of shape ``(bags, length)``, or flat with ``offsets``. A `DenseTensor` with a LoD
            brings its last level as the offsets.
        weight: The table, as for `embedding`.
        offsets: ``bags + 1`` positions, from 0 up. Ids past the last one are ignored.
        mode: ``"sum"``, ``"mean"``, ``"sqrtn"`` (the sum over the root of the count) or ``"max"``
            (whose gradient goes to the first maximum).
        per_sample_weights: A factor for each id's row, applied before pooling. The mean still
            divides by the count.
        padding_idx: As for `embedding`.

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
    """
    op = "embedding_bag"
    if mode not in _MODES:
        raise ValueError(f"{op}: mode must be one of {_MODES}, got {mode!r}")
    table, dictionary, padding_idx = as_table(op, weight, padding_idx)
    if isinstance(ids, DenseTensor) and ids.lod and offsets is None:
        offsets = ids.lod[-1]
    ids = as_ids(op, "ids", elements_of(ids), table.shape[0])
    if offsets is not None:
        offsets = as_offsets(op, "offsets", offsets, ids.size, exact=False)
    if per_sample_weights is not None:
        per_sample_weights = as_array(op, "per_sample_weights", elements_of(per_sample_weights))
    return embedding_bag_p(
        ids, table, offsets, per_sample_weights, dictionary, mode=mode, padding_idx=padding_idx
    )
