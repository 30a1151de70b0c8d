"""The one path of every assignment: cast the value, align it with the selection, and write it.

`setitem`, `set_value`, `set_value_with_tensor` and `DenseTensor.set` all end here.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._base.compat import DynamicSlice
from jaxops._base.shapes import Shape
from jaxops._base.slices import View, without_unused_steps
from jaxops._frontend.holders import check_unbatched
from jaxops._frontend.input_types import ArrayInput, Index
from jaxops._frontend.selection import Selection, index_items
from jaxops._frontend.values import cast
from jaxops._tensor_meta import DenseTensorMeta, view_of
from jaxops.primitives.read_view import read_view_p
from jaxops.primitives.set_value import set_value_p
from jaxops.primitives.write_view import write_view_p


def assign(
    op: str,
    x: jax.Array,
    selection: Selection,
    value: ArrayInput,
    *,
    meta: DenseTensorMeta | None = None,
) -> jax.Array:
    """``x`` with ``value`` written to the selection.

    With a ``meta``, ``x`` is a tensor's flat holder, and the selection is of the view that the
    meta describes.
    """
    aligned = _align(op, cast(op, value, x.dtype if meta is None else meta.dtype), selection)
    window, traced_starts = without_unused_steps(selection.window), selection.traced_starts
    if meta is None:
        return set_value_p(x, aligned, traced_starts, window=window)
    check_unbatched(op, x)
    if not traced_starts:
        return write_view_p(x, aligned, view=View.of(window, meta.strides, meta.offset))
    # A view's offset is static, so with a traced start we read all the view and write it all back.
    view = view_of(meta)
    elements = set_value_p(read_view_p(x, view=view), aligned, traced_starts, window=window)
    return write_view_p(x, elements, view=view)


def scatter(op: str, x: jax.Array, index: Index, value: ArrayInput) -> jax.Array:
    """``x`` with ``value`` written at an index that has arrays or masks, by ``x.at[index].set``."""
    array = cast(op, value, x.dtype)
    items = tuple(
        np.asarray(item, None if len(item) else int) if isinstance(item, Sequence) else item
        for item in index_items(index)
    )
    # NumPy knows neither symbolic shapes nor `jax.ds`.
    if isinstance(x.size, int) and not any(isinstance(item, DynamicSlice) for item in items):
        rank = _check_with_numpy(op, x.shape, items)
        array = array.reshape(_without_leading_ones(array.shape, rank))
    sharding = jax.typeof(x).sharding
    return x.at[items].set(array, out_sharding=sharding if sharding.mesh.explicit_axes else None)


def _align(op: str, value: jax.Array | np.ndarray, selection: Selection) -> jax.Array | np.ndarray:
    """``value`` as the primitives take it: with one axis for each axis of the window.

    The user's value broadcasts to the shape of ``x[index]``, which lacks the axes that integers
    index and has the ones that None adds. The broadcast itself is left to the primitive.
    """
    wanted = selection.shape
    shape = _without_leading_ones(value.shape, len(wanted))
    shape = (1,) * (len(wanted) - len(shape)) + shape
    if len(shape) > len(wanted) or any(n not in (1, m) for n, m in zip(shape, wanted)):
        raise ValueError(
            f"{op}: the value must broadcast to the selection's shape {wanted}, got {value.shape}"
        )
    length_on = dict(zip(selection.source_axes, shape))
    aligned = tuple(length_on.get(axis, 1) for axis in range(len(selection.window)))
    return value if value.shape == aligned else value.reshape(aligned)


def _without_leading_ones(shape: Shape, rank: int) -> Shape:
    """NumPy lets a value have more axes than its destination, if the extra ones have length one."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return shape


def _check_with_numpy(op: str, shape: Shape, items: Sequence[Any]) -> int:
    """The rank of ``x[items]``. NumPy raises for a host index out of range, which JAX would drop.

    The integers of a JAX array may be traced, so zeros stand in for them.
    """
    known = tuple(
        np.zeros((1,) * item.ndim, int)
        if isinstance(item, jax.Array) and item.dtype != bool
        else item
        for item in items
    )
    no_bytes = np.dtype([])  # an array of this dtype takes no memory, whatever its shape
    try:
        return np.empty(shape, no_bytes)[known].ndim
    except IndexError as error:
        raise IndexError(f"{op}: {error}") from None
