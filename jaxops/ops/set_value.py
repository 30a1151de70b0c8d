"""Slice assignment, in Paddle's two spellings and NumPy's.

Each spelling reads its own arguments into a `Selection`, and `jaxops._assignment` does the rest.
"""

import math
from typing import overload

import jax

from jaxops._frontend.arguments import as_array, as_ints
from jaxops._frontend.input_types import ArrayInput, Index, SliceBounds, StaticInts
from jaxops.tensor.dense_tensor import DenseTensor, unchecked_tensor
from jaxops.tensor.holders import check_unbatched
from jaxops.tensor.indexing.assignment import assign, assign_by_arrays
from jaxops.tensor.indexing.selection import (
    Selection,
    is_basic_index,
    parse_index,
    parse_slice_attributes,
)
from jaxops.tensor.indexing.values import cast


@overload
def set_value(  # type: ignore[overload-overlap]
    x: DenseTensor,
    values: ArrayInput,
    *,
    starts: SliceBounds = (),
    ends: SliceBounds = (),
    steps: SliceBounds | None = None,
    axes: StaticInts | None = None,
    decrease_axes: StaticInts = (),
    none_axes: StaticInts = (),
    shape: StaticInts | None = None,
) -> DenseTensor: ...
@overload
def set_value(
    x: ArrayInput,
    values: ArrayInput,
    *,
    starts: SliceBounds = (),
    ends: SliceBounds = (),
    steps: SliceBounds | None = None,
    axes: StaticInts | None = None,
    decrease_axes: StaticInts = (),
    none_axes: StaticInts = (),
    shape: StaticInts | None = None,
) -> jax.Array: ...
def set_value(
    x: ArrayInput | DenseTensor,
    values: ArrayInput,
    *,
    starts: SliceBounds = (),
    ends: SliceBounds = (),
    steps: SliceBounds | None = None,
    axes: StaticInts | None = None,
    decrease_axes: StaticInts = (),
    none_axes: StaticInts = (),
    shape: StaticInts | None = None,
) -> jax.Array | DenseTensor:
    """Assign ``values`` to a strided selection of ``x``. With no slices, that is all of it.

    The value broadcasts and is cast as in NumPy's assignment. Python numbers arrive exactly, or
    are rounded once to a floating dtype. The result is linear in ``x`` and the value together. A
    donated ``x`` is updated in place.

    ``starts``, ``ends`` and ``steps`` may be tensors or lists of them, and may be traced. The
    length of a traced slice is not known, so nothing about it raises: a value of length one on
    that axis fills the slice, any other is written in order until it or the slice runs out, and a
    step of 0 selects nothing. Filling a traced slice, or a traced step, costs the whole axis.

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

    Returns:
        A new array or `DenseTensor`, with the shape and dtype of ``x``.

    Raises:
        IndexError: If the slice of an axis in ``decrease_axes`` is empty.
        TypeError: If an attribute is not integers or a list of axes is traced, or the value is not
            numbers or is complex where ``x`` is real.
        ValueError: If the attributes differ in length, an axis repeats or is out of range, a step
            is 0, or an axis in ``decrease_axes`` has several elements selected; if the value does
            not fill ``shape``, does not broadcast, or has a Python number out of the dtype's
            range; or if the elements written to a `DenseTensor` overlap.

    Example:
        >>> jaxops.set_value(jnp.zeros(8, int), [7, 9], starts=[6], ends=[1], steps=[-3])
        Array([0, 0, 0, 9, 0, 0, 7, 0], dtype=int32)
    """
    op = "set_value"
    x = _as_destination(op, x)
    attributes = (starts, ends, steps, axes, decrease_axes, none_axes)
    selection = parse_slice_attributes(op, x.shape, *attributes)
    if shape is not None:
        flat, shape = cast(op, values, x.dtype), as_ints(op, "shape", shape)
        if min(shape, default=0) < 0 or math.prod(shape) != flat.size:
            raise ValueError(f"{op}: values must fill shape {shape}, got {flat.size} of them")
        values = flat.reshape(shape)
    return _assign_to(op, x, selection, values)


@overload
def set_value_with_tensor(  # type: ignore[overload-overlap]
    x: DenseTensor,
    value: ArrayInput,
    *,
    starts: SliceBounds = (),
    ends: SliceBounds = (),
    steps: SliceBounds | None = None,
    axes: StaticInts | None = None,
    decrease_axes: StaticInts = (),
    none_axes: StaticInts = (),
) -> DenseTensor: ...
@overload
def set_value_with_tensor(
    x: ArrayInput,
    value: ArrayInput,
    *,
    starts: SliceBounds = (),
    ends: SliceBounds = (),
    steps: SliceBounds | None = None,
    axes: StaticInts | None = None,
    decrease_axes: StaticInts = (),
    none_axes: StaticInts = (),
) -> jax.Array: ...
def set_value_with_tensor(
    x: ArrayInput | DenseTensor,
    value: ArrayInput,
    *,
    starts: SliceBounds = (),
    ends: SliceBounds = (),
    steps: SliceBounds | None = None,
    axes: StaticInts | None = None,
    decrease_axes: StaticInts = (),
    none_axes: StaticInts = (),
) -> jax.Array | DenseTensor:
    """`set_value` under the name that Paddle gives it for an array value.

    Args:
        x: An array or a `DenseTensor`.
        value: An array or a `DenseTensor` that broadcasts to the selection.
        starts: Entry ``i`` selects ``slice(starts[i], ends[i], steps[i])`` on axis ``axes[i]``.
        ends: As for `set_value`.
        steps: Ones by default.
        axes: The leading axes by default.
        decrease_axes: As for `set_value`.
        none_axes: As for `set_value`.

    Returns:
        A new array or `DenseTensor`, with the shape and dtype of ``x``.

    Raises:
        IndexError: As for `set_value`.
        TypeError: As for `set_value`.
        ValueError: As for `set_value`.

    Example:
        >>> x = jnp.zeros((2, 3), int)
        >>> jaxops.set_value_with_tensor(x, jnp.array([[4], [5]]), starts=[1], ends=[3], axes=[1])
        Array([[0, 4, 4],
               [0, 5, 5]], dtype=int32)
    """
    op = "set_value_with_tensor"
    x = _as_destination(op, x)
    attributes = (starts, ends, steps, axes, decrease_axes, none_axes)
    return _assign_to(op, x, parse_slice_attributes(op, x.shape, *attributes), value)


@overload
def setitem(x: DenseTensor, index: Index, value: ArrayInput) -> DenseTensor: ...  # type: ignore[overload-overlap]
@overload
def setitem(x: ArrayInput, index: Index, value: ArrayInput) -> jax.Array: ...
def setitem(
    x: ArrayInput | DenseTensor, index: Index, value: ArrayInput
) -> jax.Array | DenseTensor:
    """`set_value` in NumPy's spelling: what ``x`` would be after ``x[index] = value``.

    Args:
        x: An array or a `DenseTensor`.
        index: Any NumPy index, and also ``jax.ds(start, size, stride)``. Integers, arrays, masks
            and the start of a ``jax.ds`` may be traced. A position out of range raises if it is in
            a Python or NumPy value. If it is in a JAX array it is dropped, alone: a window is never
            shifted. A negative position wraps once, unless it is in a ``jax.ds``. A traced mask
            must be the only array in the index, and takes one value for all that it selects.
        value: A scalar, a nested list or an array, broadcast and cast as in `set_value`.

    Returns:
        A new array or `DenseTensor`, with the shape and dtype of ``x``.

    Raises:
        IndexError: If a static index is out of range, the index has too many entries, its arrays
            do not broadcast, or a mask has the wrong shape.
        TypeError: If a slice has a traced bound, an index is not an integer, a traced mask stands
            beside another array, or the value is not numbers or is complex where ``x`` is real.
        ValueError: If a step is 0, the value does not broadcast or has a Python number out of the
            dtype's range, or the elements written to a `DenseTensor` overlap.

    Example:
        >>> jaxops.setitem(jnp.zeros(5, int), np.s_[::-2], [1, 2, 3])
        Array([3, 0, 2, 0, 1], dtype=int32)
        >>> write = jax.jit(lambda x, i: jaxops.setitem(x, jax.ds(i, 3), [1, 2, 3]))
        >>> write(jnp.zeros(5, int), 3)
        Array([0, 0, 0, 1, 2], dtype=int32)
        >>> jax.jit(lambda x: jaxops.setitem(x, x < 2, 9))(jnp.arange(4))
        Array([9, 9, 2, 3], dtype=int32)
    """
    op = "setitem"
    x = _as_destination(op, x)
    if is_basic_index(index):
        return _assign_to(op, x, parse_index(op, index, x.shape), value)
    if not isinstance(x, DenseTensor):
        return assign_by_arrays(op, x, index, value)
    check_unbatched(op, x.holder)
    return x.set(..., assign_by_arrays(op, x.to_array(), index, value))


def _as_destination(op: str, x: ArrayInput | DenseTensor) -> jax.Array | DenseTensor:
    return x if isinstance(x, DenseTensor) else as_array(op, "x", x)


def _assign_to(
    op: str, x: jax.Array | DenseTensor, selection: Selection, value: ArrayInput
) -> jax.Array | DenseTensor:
    if not isinstance(x, DenseTensor):
        return assign(op, x, selection, value)
    holder = assign(op, x.holder, selection, value, meta=x.meta)
    return unchecked_tensor(holder, x.meta, x.lod)
