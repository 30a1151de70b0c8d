"""Paddle's operators on a `SelectedRows`."""

import jax

from jaxops.primitives.get_tensor_from_selected_rows import get_tensor_p
from jaxops.selected_rows import SelectedRows, checked


def merge_selected_rows(x: SelectedRows) -> SelectedRows:
    """Sum duplicate rows. The result is as long: rows ascending and distinct, then empty slots.

    Sums are in float32 or wider, in a repeatable order. Paddle sorts only if there is a duplicate.

    Example:
        >>> merged = jaxops.merge_selected_rows(jaxops.SelectedRows([2, 0, 2], 4, [1.0, 2.0, 3.0]))
        >>> merged.rows, merged.value
        (Array([0, 2, 4], dtype=int32), Array([2., 4., 0.], dtype=float32))
    """
    return checked("merge_selected_rows", x).merge()


def get_tensor_from_selected_rows(x: SelectedRows) -> jax.Array:
    """The stored values, neither merged nor scattered, as in Paddle. Nothing is copied.

    Example:
        >>> jaxops.get_tensor_from_selected_rows(jaxops.SelectedRows([2, 2], 4, [1.0, 3.0]))
        Array([1., 3.], dtype=float32)
    """
    return get_tensor_p.bind(checked("get_tensor_from_selected_rows", x).value)[0]
