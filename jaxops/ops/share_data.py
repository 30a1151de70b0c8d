"""Sharing a buffer without sharing the gradient."""

from typing import Any

from jaxops import dense_tensor, selected_rows
from jaxops._frontend.arguments import as_array
from jaxops.primitives.share_data import share_data_p


def share_data(x: Any) -> Any:
    """``x`` with no gradient, and no copy: eagerly, the very same buffer.

    A `SelectedRows` keeps its rows and height. A `DenseTensor` keeps its view and, as in Paddle,
    loses its LoD; unlike in Paddle, a non-contiguous one is shared too.

    Example:
        >>> jax.grad(lambda x: x * jaxops.share_data(x))(3.0)
        Array(3., dtype=float32, weak_type=True)
    """
    if isinstance(x, dense_tensor.DenseTensor):
        return dense_tensor.assemble(share_data(x.holder), x.meta, ())
    if isinstance(x, selected_rows.SelectedRows):
        x = selected_rows.checked("share_data", x)
        return selected_rows.assemble(x.rows, x.height, share_data(x.value))
    return share_data_p.bind(as_array("share_data", "x", x))[0]
