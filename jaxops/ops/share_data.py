"""Sharing a buffer without sharing the gradient."""

from typing import overload

import jax

from jaxops._frontend.arguments import as_array
from jaxops._frontend.input_types import ArrayInput
from jaxops.primitives.share_data import share_data_p
from jaxops.sparse.selected_rows import SelectedRows, assemble, parts_of
from jaxops.tensor.dense_tensor import DenseTensor, unchecked_tensor


@overload
def share_data(x: DenseTensor) -> DenseTensor: ...  # type: ignore[overload-overlap]
@overload
def share_data(x: SelectedRows) -> SelectedRows: ...
@overload
def share_data(x: ArrayInput) -> jax.Array: ...
def share_data(
    x: ArrayInput | DenseTensor | SelectedRows,
) -> jax.Array | DenseTensor | SelectedRows:
    """Stop the gradient of ``x`` without a copy: eagerly, the result has the very same buffer.

    Args:
        x: An array, a `SelectedRows` or a `DenseTensor`. Unlike in Paddle, a tensor that is not
            contiguous is shared too.

    Returns:
        The same kind of value. A `SelectedRows` keeps its rows and height. A `DenseTensor` keeps
        its view and, as in Paddle, loses its LoD.

    Raises:
        TypeError: If ``x`` is none of those.

    Example:
        >>> jax.grad(lambda x: x * jaxops.share_data(x))(3.0)
        Array(3., dtype=float32, weak_type=True)
    """
    if isinstance(x, DenseTensor):
        return unchecked_tensor(share_data(x.holder), x.meta, lod=())
    if isinstance(x, SelectedRows):
        parts = parts_of("share_data", x)
        return assemble(parts.with_slots(parts.rows, share_data(parts.value)))
    return share_data_p.bind(x if isinstance(x, jax.Array) else as_array("share_data", "x", x))[0]
