"""Reading an index that has arrays or masks in it, which NumPy calls advanced.

What is left once the arrays are taken out is a basic index, so integers, slices and ``jax.ds`` mean
here just what they mean there.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.checks import check_integer
from jaxops._frontend.arguments import as_array, host_integers, is_on_device
from jaxops._frontend.input_types import Index
from jaxops._jax.shapes import Dim, Shape
from jaxops._jax.versions import DynamicSlice
from jaxops.tensor.indexing.selection import (
    Selection,
    check_position,
    index_items,
    is_array_item,
    parse_index,
)

Array = jax.Array | np.ndarray


class ArraySelection(NamedTuple):
    """The elements that an advanced index picks. Its arrays broadcast together into one block.

    Attributes:
        basic: The selection if each array were whole slices, less those axes in ``source_axes``.
        positions: For each axis that an array indexes, its integers as given. A mask that is not
            traced has become the positions at which it is true.
        mask: A traced mask, with the rank of the array. It is the only array, if there is one.
        block: The shape of the block. A traced mask counts as one element.
        block_at: How many axes of ``x[index]`` come before the block.
    """

    basic: Selection
    positions: dict[int, Array]
    mask: jax.Array | None
    block: Shape
    block_at: int

    @property
    def shape(self) -> Shape:
        """The shape of ``x[index]``."""
        others = self.basic.shape
        return (*others[: self.block_at], *self.block, *others[self.block_at :])


def parse_array_index(op: str, index: Index, shape: Shape) -> ArraySelection:
    """The selection of an advanced index. Positions that the host holds must be in range."""
    items = [_as_index_array(op, x) if is_array_item(x) else x for x in index_items(index)]
    as_slices = [[slice(None)] * _axes_taken(x) if is_array_item(x) else [x] for x in items]
    basic = parse_index(op, tuple(x for some in as_slices for x in some), shape)
    left_out = len(shape) - sum(map(_axes_taken, items))
    widths = [left_out if item is Ellipsis else _axes_taken(item) for item in items]
    arrays = [(sum(widths[:i]), item) for i, item in enumerate(items) if is_array_item(item)]

    positions: dict[int, Array] = {}
    shapes, mask, taken = [], None, set[int]()
    for axis, array in arrays:
        axes = range(axis, axis + _axes_taken(array))
        taken.update(axes)
        if array.dtype != bool:
            positions[axis] = array
            shapes.append(array.shape)
            continue
        _check_mask(op, array, shape[axes.start : axes.stop], is_alone=len(arrays) == 1)
        if isinstance(array, jax.core.Tracer):
            mask = jnp.expand_dims(array, [i for i in range(len(shape)) if i not in axes])
            shapes.append((1,))
        else:
            found = np.argwhere(np.asarray(array))
            positions.update(zip(axes, found.T))
            shapes.append(found.shape[:1])

    block = _block(op, shapes)
    if 0 not in block:  # else no position is used, and NumPy checks none
        for axis, array in positions.items():
            _check_positions(op, array, axis, shape[axis])

    # NumPy puts the block where the arrays and integers stand if they stand together, else first.
    advanced = [i for i, item in enumerate(items) if not _gives_own_axes(item)]
    together = advanced[-1] - advanced[0] == len(advanced) - 1
    block_at = sum(left_out if item is Ellipsis else 1 for item in items[: advanced[0]])
    basic = basic._replace(source_axes=tuple(i for i in basic.source_axes if i not in taken))
    return ArraySelection(basic, positions, mask, block, block_at if together else 0)


def _gives_own_axes(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice | DynamicSlice)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if is_array_item(item) and item.dtype == bool else 1


def _as_index_array(op: str, item: object) -> Array:
    """A mask, or integers."""
    if is_on_device(item):
        array = as_array(op, "an index", item)
        if array.dtype != bool:
            check_integer(op, "an index", array)
        return np.zeros(0, array.dtype) if array.shape == (0,) else array
    host = np.asarray(item)
    return host if host.dtype == bool else host_integers(op, "an index", item)


def _check_positions(op: str, array: Array, axis: int, length: Dim) -> None:
    if isinstance(array, np.ndarray):
        for position in (array.min(), array.max()):
            check_position(op, int(position), axis, length, lowest=-length)


def _check_mask(op: str, mask: Array, lengths: Shape, *, is_alone: bool) -> None:
    if mask.shape != lengths and mask.shape != (0,):  # NumPy lets an empty one index any axis
        raise IndexError(
            f"{op}: a mask must have the shape {lengths} of its axes, got {mask.shape}"
        )
    if isinstance(mask, jax.core.Tracer) and not is_alone:
        raise TypeError(
            f"{op}: a traced mask must be the only array in the index, since the number of its "
            "true elements is not known. Combine the arrays into one mask."
        )


def _block(op: str, shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes))
    try:
        return jnp.broadcast_shapes(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    except ValueError:
        raise IndexError(f"{op}: the index's arrays must broadcast, got shapes {shapes}") from None
