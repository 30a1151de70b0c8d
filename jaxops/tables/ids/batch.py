"""Flattening a batch of ids on the host, and putting their rows back into its shape."""

import numpy as np
from numpy.typing import ArrayLike

from jaxops._frontend.forks import on_device_unless_forked
from jaxops._frontend.raw_ids import as_id_array, plain_ids
from jaxops.tensor.dense_tensor import DenseTensor, tensor_like
from jaxops.tensor.holders import check_unbatched


class Batch:
    """A batch of ids of any shape. The attribute ``ids`` is a vector of those that are not padding.

    The elements of a `DenseTensor` after the end of its LoD are padding, unless ``reads_past_lod``.
    """

    def __init__(
        self, op: str, ids: object, where: ArrayLike | None, *, reads_past_lod: bool = False
    ) -> None:
        self._tensor = ids if isinstance(ids, DenseTensor) else None
        array = as_id_array(op, ids) if self._tensor is None else _elements(op, self._tensor)
        self.shape, self.size = array.shape, array.size
        self._is_id = None if where is None else _as_mask(op, where, array.shape)
        if self._tensor is not None and self._tensor.lod and not reads_past_lod:
            end = as_id_array(op, self._tensor.lod[-1])[-1]
            inside = np.zeros(array.shape, bool)
            inside[:end] = True
            self._is_id = inside if self._is_id is None else inside & self._is_id
        self.ids = plain_ids(op, array.ravel() if self._is_id is None else array[self._is_id])

    def shaped(self, rows: np.ndarray) -> np.ndarray | DenseTensor:
        """Put a row for each of ``ids`` back into the shape of the batch, with -1 for padding."""
        if self._is_id is None:
            result = rows.reshape(self.shape)
        else:
            result = np.full(self.shape, -1, np.int32)
            result[self._is_id] = rows
        if self._tensor is None:
            return result
        return tensor_like(self._tensor, on_device_unless_forked(result), self._tensor.lod)  # type: ignore[arg-type]


def _elements(op: str, tensor: DenseTensor) -> np.ndarray:
    """``tensor.to_array()`` as a NumPy view, so that no XLA computation runs."""
    check_unbatched(op, tensor.holder)
    start = as_id_array(op, tensor.holder)[tensor.offset :]
    strides = [stride * start.strides[0] for stride in tensor.strides]
    return np.lib.stride_tricks.as_strided(start, tensor.shape, strides, writeable=False)


def _as_mask(op: str, where: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    mask = _elements(op, where) if isinstance(where, DenseTensor) else np.asarray(where)
    if mask.dtype != bool and mask.size:
        raise TypeError(f"{op}: where must be booleans, got {mask.dtype}")
    try:
        return np.broadcast_to(mask.astype(bool, copy=False), shape)
    except ValueError:
        raise ValueError(
            f"{op}: where must broadcast to the shape of the ids, {shape}, got {mask.shape}"
        ) from None
