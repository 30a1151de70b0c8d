"""Pooling the sequences of a `DenseTensor`."""

import jax.numpy as jnp

from jaxops._base.dtypes import integer_sum_dtype
from jaxops._base.ragged import clean_offsets, is_intact
from jaxops._base.rows import per_row
from jaxops._frontend.input_types import ArrayInput
from jaxops.primitives.sequence_pool import sequence_pool_p
from jaxops.tensor.dense_tensor import DenseTensor, tensor_like
from jaxops.tensor.holders import check_unbatched
from jaxops.tensor.indexing.values import cast

_MODES = dict(SUM="sum", AVERAGE="mean", SQRT="sqrtn", MAX="max", FIRST="first", LAST="last")


def sequence_pool(x: DenseTensor, pooltype: str, *, pad_value: ArrayInput = 0) -> DenseTensor:
    """Reduce each sequence of the last LoD level to one row.

    As in `embedding_bag`, integers are widened to be summed, and bad traced offsets give NaN.

    Args:
        x: A tensor with at least one LoD level.
        pooltype: ``SUM``, ``AVERAGE``, ``SQRT`` (the sum over the root of the length), ``MAX``
            (whose gradient goes to the first maximum), ``FIRST`` or ``LAST``, in either case.
        pad_value: The scalar that an empty sequence gives.

    Returns:
        A contiguous tensor with a row for each sequence, and the other levels as its LoD.

    Raises:
        TypeError: If ``x`` is not a `DenseTensor`, or ``pooltype`` does not suit its dtype, as
            with the average of integers.
        ValueError: If ``x`` has no LoD or has batch axes from ``vmap``, ``pooltype`` is unknown,
            or ``pad_value`` is not a scalar that fits the dtype.

    Example:
        >>> x = jaxops.DenseTensor.from_array([1.0, 2.0, 3.0, 4.0], lod=[[0, 1, 1, 4]])
        >>> jaxops.sequence_pool(x, "AVERAGE", pad_value=-1).to_array()
        Array([ 1., -1.,  3.], dtype=float32)
    """
    op = "sequence_pool"
    if not isinstance(x, DenseTensor):
        raise TypeError(f"{op}: x must be a DenseTensor with a LoD, got {type(x).__name__}")
    check_unbatched(op, x.holder)
    if not x.lod:
        raise ValueError(f"{op}: x must have a LoD, got none. Give it one with .reset_lod().")
    if not isinstance(pooltype, str) or pooltype.upper() not in _MODES:
        raise ValueError(f"{op}: pooltype must be one of {tuple(_MODES)}, got {pooltype!r}")
    mode, offsets = _MODES[pooltype.upper()], x.lod[-1]
    dtype = integer_sum_dtype(x.dtype) if mode == "sum" else x.dtype
    padding = cast(op, pad_value, dtype)
    if padding.ndim:
        raise ValueError(f"{op}: pad_value must be a scalar, got shape {padding.shape}")
    pooled = sequence_pool_p(x.to_array().astype(dtype), offsets, mode=mode)
    # The primitive gives zeros for an empty sequence, so the default needs no second pass.
    if type(pad_value) is not int or pad_value != 0:
        empty = (jnp.diff(clean_offsets(offsets, x.shape[0])) == 0) & is_intact(offsets, x.shape[0])
        pooled = jnp.where(per_row(empty, pooled.ndim), padding, pooled)
    return tensor_like(x, pooled, x.lod[:-1])
