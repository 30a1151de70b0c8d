"""Row lookups, plain and pooled."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._base.checks import check_table
from jaxops._frontend.arguments import as_array, as_ids, as_padding
from jaxops._frontend.lod import as_offsets
from jaxops._frontend.values import cast
from jaxops.dense_tensor import DenseTensor, rewrap, unwrap
from jaxops.log_quantized import LogQuantized
from jaxops.primitives.embedding import embedding_p
from jaxops.primitives.embedding_bag import embedding_bag_p
from jaxops.primitives.embedding_grad_sparse import gradient_slots
from jaxops.selected_rows import SelectedRows, assemble

_MODES = ("sum", "mean", "sqrtn", "max")


def embedding(ids: Any, weight: Any, *, padding_idx: int | None = -1) -> Any:
    """The rows of ``weight`` that ``ids`` name, of shape ``ids.shape + weight.shape[1:]``.

    It is linear in ``weight``. ``jax.grad`` gives a dense gradient and `grad` a `SelectedRows`.

    Args:
        ids: Integers of any shape. A negative id means no row: it reads zeros and gets no
            gradient. An id at or past the height raises ``IndexError`` in a list or a NumPy array;
            in a JAX array it reads NaN (zero from an integer table) and gets no gradient. A
            `DenseTensor` gives a `DenseTensor` with the same LoD.
        weight: The table, an array or a `LogQuantized`.
        padding_idx: An id that reads zeros and gets no gradient, or -1 or None for none.

    Example:
        >>> jaxops.embedding([2, 0, -1], jnp.array([10.0, 11.0, 12.0]), padding_idx=0)
        Array([12.,  0.,  0.], dtype=float32)
    """
    table, dictionary, padding_idx = _table("embedding", weight, padding_idx)
    rows = as_ids("embedding", "ids", unwrap(ids), table.shape[0])
    found = embedding_p(rows, table, dictionary, padding_idx=padding_idx, nan_past_end=True)
    return rewrap(found, ids)


def embedding_grad_sparse(
    ids: Any, weight: Any, out_grad: Any, *, padding_idx: int | None = -1
) -> SelectedRows:
    """The gradient of `embedding` in its table, with one slot for each id, in order.

    An id that gets no gradient leaves an empty slot. That includes padding, which Paddle keeps.

    Args:
        ids: As for `embedding`.
        weight: Only its shape and dtype are read, so a ``jax.ShapeDtypeStruct`` will do.
        out_grad: The cotangent of the lookup's result.
        padding_idx: As for `embedding`.

    Example:
        >>> table = jax.ShapeDtypeStruct((4,), jnp.float32)
        >>> g = jaxops.embedding_grad_sparse([3, 1], table, [5.0, 6.0], padding_idx=1)
        >>> g.rows, g.value
        (Array([3, 4], dtype=int32), Array([5., 0.], dtype=float32))
    """
    op = "embedding_grad_sparse"
    if isinstance(weight, LogQuantized):
        weight = jax.ShapeDtypeStruct(weight.codes.shape, weight.dict.dtype)
    elif not hasattr(weight, "dtype"):
        weight = as_array(op, "weight", weight)
    padding_idx = as_padding(op, padding_idx)
    check_table(op, weight, padding_idx)
    height, *row = weight.shape
    ids, out_grad = (
        as_ids(op, "ids", unwrap(ids), height),
        as_array(op, "out_grad", unwrap(out_grad)),
    )
    if out_grad.shape != (*ids.shape, *row):
        raise ValueError(
            f"{op}: out_grad must have shape {(*ids.shape, *row)}, got {out_grad.shape}"
        )
    dtype = jax.dtypes.canonicalize_dtype(weight.dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{op}: weight must be floating or complex to have a gradient, got {dtype}")
    out_grad = cast(op, out_grad, dtype)
    rows, value = gradient_slots(ids, out_grad, height, padding_idx)
    return assemble(rows, height, value)


def embedding_bag(
    ids: Any,
    weight: Any,
    offsets: Any = None,
    *,
    mode: str = "sum",
    per_sample_weights: Any = None,
    padding_idx: int | None = -1,
) -> jax.Array:
    """Look up each bag of ids and pool its rows, giving shape ``(bags, *weight.shape[1:])``.

    Padding and negative ids are not counted, and an empty bag gives zeros. An id past the table
    is treated as in `embedding`, so a traced one makes its bag NaN. Sums are in float32 or wider.
    The result is differentiable in the table, its dictionary and the weights.

    Args:
        ids: Of shape ``(bags, length)``, or flat with ``offsets``. A `DenseTensor` with a LoD
            brings its last level as the offsets.
        weight: The table, an array or a `LogQuantized`.
        offsets: ``bags + 1`` positions, from 0 up. Ids past the last one are ignored.
        mode: ``"sum"``, ``"mean"``, ``"sqrtn"`` (the sum over the root of the count) or ``"max"``
            (whose gradient goes to the first maximum).
        per_sample_weights: A factor for each id's row, applied before pooling. The mean still
            divides by the count.
        padding_idx: As for `embedding`.

    Example:
        >>> jaxops.embedding_bag([0, 1, 3], jnp.arange(4.0), [0, 2, 2, 3], mode="mean")
        Array([0.5, 0. , 3. ], dtype=float32)
    """
    op = "embedding_bag"
    if mode not in _MODES:
        raise ValueError(f"{op}: mode must be one of {_MODES}, got {mode!r}")
    table, dictionary, padding_idx = _table(op, weight, padding_idx)
    if isinstance(ids, DenseTensor) and ids.lod and offsets is None:
        offsets = ids.lod[-1]
    ids = as_ids(op, "ids", unwrap(ids), table.shape[0])
    if offsets is not None:
        offsets = as_offsets(op, "offsets", offsets, ids.size, exact=False)
    weights = unwrap(per_sample_weights)
    if weights is not None:
        weights = as_array(op, "per_sample_weights", weights)
    operands = (ids, table, offsets, weights, dictionary)
    return embedding_bag_p(*operands, mode=mode, padding_idx=padding_idx)


def _table(op: str, weight: Any, padding_idx: Any) -> tuple[jax.Array, jax.Array | None, int]:
    dictionary = None
    if isinstance(weight, LogQuantized):
        weight, dictionary = weight.codes, as_array(op, "dict", weight.dict)
    table, padding_idx = as_array(op, "weight", unwrap(weight)), as_padding(op, padding_idx)
    check_table(op, table, padding_idx)
    return table, dictionary, padding_idx
