"""Summing the duplicate rows of a `SelectedRows`."""

from jaxops.sparse.merging import merge
from jaxops.sparse.selected_rows import SelectedRows, assemble, parts_of


def merge_selected_rows(x: SelectedRows) -> SelectedRows:
    """Sum the slots that name the same row, in float32 or wider and in a repeatable order.

    Args:
        x: Rows in any order, perhaps with duplicates and empty slots.

    Returns:
        The same array in as many slots: rows ascending and distinct, then empty slots. Paddle
        sorts only if there is a duplicate.

    Raises:
        TypeError: If ``x`` is not a `SelectedRows`, or its rows are no longer integers.

    Example:
        >>> merged = jaxops.merge_selected_rows(jaxops.SelectedRows([2, 0, 2], 4, [1.0, 2.0, 3.0]))
        >>> merged.rows, merged.value
        (Array([0, 2, 4], dtype=int32), Array([2., 4., 0.], dtype=float32))
    """
    return assemble(merge(parts_of("merge_selected_rows", x)))
