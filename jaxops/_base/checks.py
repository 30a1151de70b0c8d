"""Checks of shapes and dtypes that several operators share. ``op`` is named in the error."""

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.export import is_symbolic_dim

from jaxops._base.log_codes import LEVELS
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


def decoded_dtype(op: str, codes: ShapedArray, dictionary: ShapedArray | None) -> np.dtype:
    """The dtype that ``codes`` decode to, which is their own if there is no dictionary."""
    if dictionary is None:
        return codes.dtype
    if codes.dtype != jnp.int8:
        raise TypeError(f"{op}: the codes must be int8, got {codes.dtype}")
    if not jnp.issubdtype(dictionary.dtype, jnp.floating):
        raise TypeError(f"{op}: dict must be floating, got {dictionary.dtype}")
    if dictionary.ndim != 1 or dictionary.shape[0] > LEVELS:
        raise ValueError(
            f"{op}: dict must be a vector of at most {LEVELS} entries, got shape {dictionary.shape}"
        )
    return dictionary.dtype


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
