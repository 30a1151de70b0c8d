"""The row-sparse gradient of a lookup, made by hand instead of by `jaxops.grad`."""

from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp

from jaxops._base.checks import check_table
from jaxops._base.codecs import decoded_type
from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.summation import Terms
from jaxops._frontend.arguments import as_array, as_ids, as_padding
from jaxops._frontend.input_types import ArrayInput, IntegerInput
from jaxops._jax.shapes import ShapeAndDtype
from jaxops.primitives.embedding import read_rows
from jaxops.primitives.embedding_grad_sparse import gradient_slots
from jaxops.primitives.find_runs import plan_sums
from jaxops.primitives.merge_selected_rows import merge_selected_rows_p
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import SelectedRows, assemble
from jaxops.tables.weights import Quantized, TableInput, stored_form
from jaxops.tensor.dense_tensor import DenseTensor
from jaxops.tensor.indexing.values import cast


def embedding_grad_sparse(
    ids: IntegerInput | DenseTensor,
    weight: TableInput | ShapeAndDtype,
    out_grad: ArrayInput | DenseTensor,
    *,
    padding_idx: SupportsIndex | None = -1,
) -> SelectedRows:
    """Compute the gradient of `embedding` in its table, from the gradient of its result.

    Args:
        ids: As for `embedding`.
        weight: Only its shape and dtype are read, so a ``jax.ShapeDtypeStruct`` will do.
        out_grad: The cotangent of the lookup's result, of shape ``ids.shape + weight.shape[1:]``.
        padding_idx: As for `embedding`.

    Returns:
        A `SelectedRows` of the table's shape and dtype, with one slot for each id, in order. An id
        that gets no gradient leaves an empty slot. That includes padding, which Paddle keeps. If
        the table is 16-bit and ``out_grad`` is wider, the first slot of each row has the row's sum
        and its others are zero, so that nothing is rounded before it is summed.

    Raises:
        IndexError: As for `embedding`.
        TypeError: If the ids are not integers, or the table is neither floating nor complex.
        ValueError: If ``out_grad`` has another shape, and as for `embedding`.

    Example:
        >>> table = jax.ShapeDtypeStruct((4,), jnp.float32)
        >>> g = jaxops.embedding_grad_sparse([3, 1], table, [5.0, 6.0], padding_idx=1)
        >>> g.rows, g.value
        (Array([3, 4], dtype=int32), Array([5., 0.], dtype=float32))
    """
    op = "embedding_grad_sparse"
    table = _table_type(op, weight)
    padding_idx = as_padding(op, padding_idx)
    check_table(op, table, padding_idx)
    height, *row_shape = table.shape
    ids = as_ids(op, "ids", ids, height)
    out_grad = as_array(op, "out_grad", out_grad)
    if out_grad.shape != (expected := (*ids.shape, *row_shape)):
        raise ValueError(f"{op}: out_grad must have shape {expected}, got {out_grad.shape}")
    dtype = jax.dtypes.canonicalize_dtype(table.dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{op}: weight must be floating or complex to have a gradient, got {dtype}")
    wide = dtype if out_grad.dtype == dtype else accumulator_dtype(dtype)
    rows, value = gradient_slots(ids, cast(op, out_grad, wide), height, padding_idx)
    if wide != dtype:
        value = _summed_into_first_slots(rows, value, height).astype(dtype)
    return assemble(Parts(rows, height, value))


def _summed_into_first_slots(rows: jax.Array, value: jax.Array, height: int) -> jax.Array:
    _, summation = plan_sums(rows, Terms(value), height, rows.size)
    sums = merge_selected_rows_p(value, summation, slots=rows.size)
    return read_rows(sums, summation.run_of_first_slots())


def _table_type(op: str, weight: Any) -> ShapeAndDtype:
    """The shape and dtype of the table, as decoded. A NumPy table is not copied to a device."""
    if isinstance(weight, Quantized):
        return decoded_type(*stored_form(op, weight))
    return weight if hasattr(weight, "dtype") else as_array(op, "weight", weight)
