"""Paddle's operators on a `SelectedRows`."""

from jaxops.ops.get_tensor_from_selected_rows import get_tensor_from_selected_rows
from jaxops.ops.merge_selected_rows import merge_selected_rows

__all__ = ["get_tensor_from_selected_rows", "merge_selected_rows"]
