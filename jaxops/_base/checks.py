"""Checks of shapes and dtypes that several operators share. ``op`` is named in the error."""

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.export import is_symbolic_dim

from jaxops._base.slices import View
from jaxops._jax.shapes import Dim, Shape, ShapeAndDtype

# Rows are int32, and the height itself marks an empty slot.
MAX_HEIGHT = 2**31 - 1


def check_integer(op: str, name: str, x: ShapeAndDtype) -> None:
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers, got {x.dtype}")


def check_height(op: str, height: Dim) -> None:
    if not is_symbolic_dim(height) and not 0 <= height <= MAX_HEIGHT:
        raise ValueError(f"{op}: the height must be from 0 to 2**31 - 1, got {height}")


def check_table(op: str, table: ShapeAndDtype, padding_idx: int) -> None:
    """A table needs a row axis, of which ``padding_idx`` is a row or -1."""
    if not table.shape:
        raise ValueError(f"{op}: weight must have a row axis, got a scalar")
    height = table.shape[0]
    check_height(op, height)
    if padding_idx < -1:
        raise ValueError(
            f"{op}: padding_idx must be a row, or -1 or None for no padding, got {padding_idx}. "
            f"To count from the end, add the height: {padding_idx + height}."
        )
    if not is_symbolic_dim(height) and padding_idx >= height:
        raise IndexError(f"{op}: padding_idx must be below the height {height}, got {padding_idx}")


def check_offsets(op: str, offsets: ShapeAndDtype) -> None:
    check_integer(op, "offsets", offsets)
    if len(offsets.shape) != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"{op}: offsets must be a vector with one entry more than there are sequences, "
            f"got shape {offsets.shape}"
        )


def check_poolable(op: str, dtype: np.dtype, mode: str) -> None:
    """A mode that only picks a row, such as ``"first"``, takes any dtype."""
    kinds = {
        "sum": (jnp.number,),
        "mean": (jnp.inexact,),
        "sqrtn": (jnp.inexact,),
        "max": (jnp.floating, jnp.integer),
    }.get(mode)
    if kinds and not any(jnp.issubdtype(dtype, kind) for kind in kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{op}: pooling by {mode} needs a dtype that is {expected}, got {dtype}")


def check_assigned_value(op: str, x: ShapedArray, value: ShapedArray, shape: Shape) -> None:
    """``value`` must have the dtype of ``x``, and on each axis the given length or length one."""
    if value.dtype != x.dtype:
        raise TypeError(f"{op}: value must have dtype {x.dtype}, got {value.dtype}")
    if value.ndim != len(shape) or any(n not in (1, m) for n, m in zip(value.shape, shape)):
        raise ValueError(f"{op}: value must broadcast to shape {shape}, got {value.shape}")


def check_view_in_holder(op: str, holder_shape: Shape, view: View) -> None:
    """Every element of the view must lie in the holder, which must be flat."""
    if len(holder_shape) != 1:
        raise ValueError(f"{op}: the holder must be flat, got shape {holder_shape}")
    if 0 in view.dims or is_symbolic_dim(holder_shape[0]):
        return
    low, high = view.bounds
    if low < 0 or high >= holder_shape[0]:
        raise ValueError(
            f"{op}: the view leaves its holder. Dims {view.dims}, strides {view.strides} and "
            f"offset {view.offset} reach elements {low} to {high} of {holder_shape[0]}."
        )
