"""Taking the values out of a `SelectedRows`."""

import jax

from jaxops.primitives.get_tensor_from_selected_rows import get_tensor_p
from jaxops.sparse.selected_rows import SelectedRows, parts_of


def get_tensor_from_selected_rows(x: SelectedRows) -> jax.Array:
    """Get the stored values, neither merged nor scattered, as in Paddle. Nothing is copied.

    Args:
        x: Any `SelectedRows`. For the array that it stands for, call ``x.to_dense()`` instead.

    Returns:
        ``x.value``, with one row for each slot.

    Raises:
        TypeError: If ``x`` is not a `SelectedRows`, or its rows are no longer integers.

    Example:
        >>> jaxops.get_tensor_from_selected_rows(jaxops.SelectedRows([2, 2], 4, [1.0, 3.0]))
        Array([1., 3.], dtype=float32)
    """
    return get_tensor_p.bind(parts_of("get_tensor_from_selected_rows", x).value)[0]
