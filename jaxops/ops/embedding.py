"""Looking up rows of a table."""

from typing import SupportsIndex, overload

import jax

from jaxops._frontend.arguments import as_ids
from jaxops._frontend.input_types import IntegerInput
from jaxops.primitives.embedding import embedding_p
from jaxops.tables.weights import TableInput, as_table
from jaxops.tensor.dense_tensor import DenseTensor, tensor_like


@overload
def embedding(  # type: ignore[overload-overlap]
    ids: DenseTensor, weight: TableInput, *, padding_idx: SupportsIndex | None = -1
) -> DenseTensor: ...
@overload
def embedding(
    ids: IntegerInput, weight: TableInput, *, padding_idx: SupportsIndex | None = -1
) -> jax.Array: ...
def embedding(
    ids: IntegerInput | DenseTensor, weight: TableInput, *, padding_idx: SupportsIndex | None = -1
) -> jax.Array | DenseTensor:
    """Look up the rows of ``weight`` that ``ids`` name.

    It is linear in ``weight``. ``jax.grad`` gives a dense gradient and `grad` a `SelectedRows`.

    Args:
        ids: Integers of any shape. A negative id means no row: it reads zeros and gets no
            gradient. In a JAX array, an id at or past the table's height reads NaN (zero from an
            integer table) and gets no gradient.
        weight: The table: an array, a `DenseTensor`, a `RowQuantized` or a `LogQuantized`.
        padding_idx: An id that reads zeros and gets no gradient, or -1 or None for none.

    Returns:
        The rows, of shape ``ids.shape + weight.shape[1:]``, decoded if the table is quantized. If
        ``ids`` is a `DenseTensor` so is the result, with the same LoD.

    Raises:
        IndexError: If ``padding_idx``, or an id in a list or a NumPy array, is at or past the
            height.
        TypeError: If the ids are not integers.
        ValueError: If ``weight`` is a scalar or has ``2**31`` rows or more, or ``padding_idx`` is
            below -1.

    Example:
        >>> jaxops.embedding([2, 0, -1], jnp.array([10.0, 11.0, 12.0]), padding_idx=0)
        Array([12.,  0.,  0.], dtype=float32)
    """
    op = "embedding"
    table, codec, padding_idx = as_table(op, weight, padding_idx)
    rows = as_ids(op, "ids", ids, table.shape[0])
    found = embedding_p(rows, table, codec, padding_idx=padding_idx, nan_past_end=True)
    return tensor_like(ids, found, ids.lod) if isinstance(ids, DenseTensor) else found
