"""Taking the ids out of a batch, and putting their rows in its shape."""

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxops._frontend.raw_ids import as_id_array, as_keys
from jaxops.tensor.dense_tensor import DenseTensor, tensor_like
from jaxops.tensor.holders import check_unbatched


class Batch:
    """Ids in any shape. ``keys`` has those that are not padding."""

    def __init__(self, op: str, ids: object, where: ArrayLike | None) -> None:
        self._tensor = ids if isinstance(ids, DenseTensor) else None
        if self._tensor is not None:
            check_unbatched(op, self._tensor.holder)
            ids = self._tensor.to_array()
        array = as_id_array(op, ids)
        self._shape, self.size = array.shape, array.size
        self._is_id = None if where is None else _as_mask(op, where, array.shape)
        if self._tensor is not None and self._tensor.lod:
            end = as_id_array(op, self._tensor.lod[-1])[-1]
            inside = np.zeros(array.shape, bool)
            inside[:end] = True
            self._is_id = inside if self._is_id is None else inside & self._is_id
        self.keys = as_keys(op, array.ravel() if self._is_id is None else array[self._is_id])

    def shaped(self, rows: np.ndarray) -> np.ndarray | DenseTensor:
        """A row for each key, as the batch was given."""
        if self._is_id is None:
            result = rows.reshape(self._shape)
        else:
            result = np.full(self._shape, -1, np.int32)
            result[self._is_id] = rows
        if self._tensor is None:
            return result
        return tensor_like(self._tensor, jnp.asarray(result), self._tensor.lod)


def _as_mask(op: str, where: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(where)
    if mask.dtype != bool and mask.size:
        raise TypeError(f"{op}: where must be booleans, got {mask.dtype}")
    try:
        return np.broadcast_to(mask.astype(bool, copy=False), shape)
    except ValueError:
        raise ValueError(
            f"{op}: where must broadcast to the shape of the ids, {shape}, got {mask.shape}"
        ) from None
