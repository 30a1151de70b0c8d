"""Slice assignment, in Paddle's two spellings and NumPy's."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.compat import DynamicSlice
from jaxops._base.slices import simplified
from jaxops._frontend.arguments import as_array, as_ints
from jaxops._frontend.selection import (
    Selection,
    from_attributes,
    from_index,
    is_basic,
)
from jaxops._frontend.values import align, cast
from jaxops.dense_tensor import DenseTensor, assign, unwrap
from jaxops.primitives.set_value import set_value_p

Ints = Sequence[int]


def set_value(
    x: Any,
    values: Any,
    *,
    starts: Ints = (),
    ends: Ints = (),
    steps: Ints | None = None,
    axes: Ints | None = None,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    shape: Ints | None = None,
) -> Any:
    """``x`` with ``values`` assigned to a strided selection. With no slices, that is all of it.

    The value broadcasts and is cast as in NumPy's assignment. Python numbers are converted
    exactly, and one that does not fit the dtype raises. The result is linear in ``x`` and the
    value together. A donated ``x`` is updated in place.

    Args:
        x: An array, or a `DenseTensor`, which is written through its view and keeps its LoD.
        values: A scalar, a nested list, an array, or a flat list with ``shape``.
        starts: Entry ``i`` selects ``slice(starts[i], ends[i], steps[i])`` on axis ``axes[i]``.
        ends: To run down through index 0, pass an end below ``-length``.
        steps: Ones by default.
        axes: The leading axes by default.
        decrease_axes: Axes of one selected element that the value lacks, as after an integer index.
        none_axes: For each entry ``k``, the value has an axis of length one before axis ``k``.
        shape: The shape of a flat ``values``.

    Example:
        >>> jaxops.set_value(jnp.zeros(8, int), [7, 9], starts=[6], ends=[1], steps=[-3])
        Array([0, 0, 0, 9, 0, 0, 7, 0], dtype=int32)
    """
    op = "set_value"
    x = _destination(op, x)
    attributes = (starts, ends, steps, axes, decrease_axes, none_axes)
    selection = from_attributes(op, x.shape, *attributes)
    value = cast(op, unwrap(values), x.dtype)
    if shape is not None:
        shape = as_ints(op, "shape", shape)
        if min(shape, default=0) < 0 or math.prod(shape) != value.size:
            raise ValueError(f"{op}: values must fill shape {shape}, got {value.size} of them")
        value = value.reshape(shape)
    return _assign(op, x, selection, value)


def set_value_with_tensor(
    x: Any,
    value: Any,
    *,
    starts: Ints = (),
    ends: Ints = (),
    steps: Ints | None = None,
    axes: Ints | None = None,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
) -> Any:
    """`set_value` under the name that Paddle gives it for an array value.

    Example:
        >>> x = jnp.zeros((2, 3), int)
        >>> jaxops.set_value_with_tensor(x, jnp.array([[4], [5]]), starts=[1], ends=[3], axes=[1])
        Array([[0, 4, 4],
               [0, 5, 5]], dtype=int32)
    """
    op = "set_value_with_tensor"
    x = _destination(op, x)
    attributes = (starts, ends, steps, axes, decrease_axes, none_axes)
    selection = from_attributes(op, x.shape, *attributes)
    return _assign(op, x, selection, cast(op, unwrap(value), x.dtype))


def setitem(x: Any, index: Any, value: Any) -> Any:
    """`set_value` in NumPy's spelling: what ``x`` would be after ``x[index] = value``.

    Args:
        x: An array or a `DenseTensor`.
        index: Any basic index, and also traced integers and ``jax.ds(start, size, stride)`` with
            a traced start. A traced integer wraps once if it is negative; the start of a
            ``jax.ds`` does not. Traced positions outside ``x`` are dropped, and the window is
            never shifted. Array and mask indices go to ``x.at[index].set``.
        value: A scalar, a nested list or an array.

    Example:
        >>> jaxops.setitem(jnp.zeros(5, int), np.s_[::-2], [1, 2, 3])
        Array([3, 0, 2, 0, 1], dtype=int32)
        >>> write = jax.jit(lambda x, i: jaxops.setitem(x, jax.ds(i, 3), [1, 2, 3]))
        >>> write(jnp.zeros(5, int), 3)
        Array([0, 0, 0, 1, 2], dtype=int32)
    """
    op = "setitem"
    x = _destination(op, x)
    value = cast(op, unwrap(value), x.dtype)
    if is_basic(index):
        return _assign(op, x, from_index(op, index, x.shape), value)
    result = _scatter(
        jnp.asarray(unwrap(x)), index if isinstance(index, tuple) else (index,), value
    )
    return x.set(..., result) if isinstance(x, DenseTensor) else result


def _scatter(x: jax.Array, index: tuple[Any, ...], value: Any) -> jax.Array:
    """``x.at[index].set``, after NumPy has checked what the host holds, which JAX would narrow."""
    index = tuple(
        np.asarray(i, None if len(i) else int) if isinstance(i, Sequence) else i for i in index
    )
    if isinstance(x.size, int) and not any(isinstance(i, DynamicSlice) for i in index):
        is_id = [isinstance(i, jax.Array) and i.dtype != bool for i in index]
        known = tuple(np.zeros((1,) * i.ndim, int) if hide else i for i, hide in zip(index, is_id))
        try:
            rank = np.empty(x.shape, np.dtype([]))[known].ndim
        except IndexError as error:
            raise IndexError(f"setitem: {error}") from None
        while value.ndim > rank and value.shape[0] == 1:
            value = value[0]
    sharding = jax.typeof(x).sharding
    return x.at[index].set(value, out_sharding=sharding if sharding.mesh.explicit_axes else None)


def _destination(op: str, x: Any) -> Any:
    return x if isinstance(x, DenseTensor) else as_array(op, "x", x)


def _assign(op: str, x: Any, selection: Selection, value: Any) -> Any:
    if isinstance(x, DenseTensor):
        return assign(op, x, selection, value)
    value = align(op, value, selection.target, x.ndim)
    return set_value_p(x, value, selection.starts, window=simplified(selection.window))
