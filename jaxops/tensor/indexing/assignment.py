"""The one path of every assignment: cast the value, align it with the selection, and write it.

`setitem`, `set_value`, `set_value_with_tensor` and `DenseTensor.set` all end here.
"""

import jax
import jax.numpy as jnp

from jaxops._base.slices import View, without_unused_steps
from jaxops._frontend.arguments import as_array
from jaxops._frontend.input_types import ArrayInput, Index
from jaxops._jax.shapes import Shape
from jaxops.primitives.get_slice import get_slice_p
from jaxops.primitives.read_view import read_view_p
from jaxops.primitives.set_value import set_value_p
from jaxops.primitives.write_view import write_view_p
from jaxops.tensor.holders import check_unbatched
from jaxops.tensor.indexing.array_index import Array, parse_array_index
from jaxops.tensor.indexing.scatter import scatter
from jaxops.tensor.indexing.selection import Selection
from jaxops.tensor.indexing.traced_slices import MaskedWrite, as_masked_write
from jaxops.tensor.indexing.values import cast
from jaxops.tensor.meta import DenseTensorMeta, view_of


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
    x = x if meta is None else as_array(op, "the holder", x)  # unflattening checks nothing
    aligned = _align(op, cast(op, value, x.dtype), selection)
    selection = selection._replace(window=without_unused_steps(selection.window))
    if meta is None:
        return _write(x, selection, aligned)
    check_unbatched(op, x)
    if not selection.traced_starts and not selection.traced_slices:
        return write_view_p(x, aligned, view=View.of(selection.window, meta.strides, meta.offset))
    # A view's offset is static, so with a traced start we read all the view and write it all back.
    view = view_of(meta)
    return write_view_p(x, _write(read_view_p(x, view=view), selection, aligned), view=view)


def assign_by_arrays(op: str, x: jax.Array, index: Index, value: ArrayInput) -> jax.Array:
    """``x`` with ``value`` written at an index that has arrays or masks."""
    selection = parse_array_index(op, index, x.shape)
    window = without_unused_steps(selection.basic.window)
    basic, array = selection.basic._replace(window=window), cast(op, value, x.dtype)
    note = "" if selection.mask is None else ". A traced mask takes one value for all it selects."
    shape = _padded_shape(op, array.shape, selection.shape, note)
    if 0 in selection.shape or 0 in x.shape:
        return x

    # Move the block's axes to the front, and give the others the axes of the window.
    block = range(selection.block_at, selection.block_at + len(selection.block))
    others = [axis for axis in range(len(shape)) if axis not in block]
    array = array.reshape(shape).transpose([*block, *others])
    on_window = _on_window_axes(array.shape[len(block) :], basic)
    if selection.positions:
        array = array.reshape(*array.shape[: len(block)], *on_window)
        return scatter(x, selection._replace(basic=basic), array)
    if selection.mask is None:  # the index's only array is a plain True
        return _write(x, basic, array.reshape(on_window))
    array = jnp.reshape(array, on_window)
    return _write_masked(x, MaskedWrite(window, basic.traced_starts, array, selection.mask))


def _write(x: jax.Array, selection: Selection, value: Array) -> jax.Array:
    """``value`` has one axis for each axis of the window."""
    window, slices = selection.window, selection.traced_slices
    if not slices:
        return set_value_p(x, value, selection.traced_starts, window=window)
    if 0 in x.shape or 0 in value.shape:
        return x
    decreased = set(range(x.ndim)) - set(selection.source_axes)
    return _write_masked(x, as_masked_write(x, window, slices, jnp.asarray(value), decreased))


def _write_masked(x: jax.Array, write: MaskedWrite) -> jax.Array:
    window, starts, value, mask = write
    if all(span.covers(length) for span, length in zip(window, x.shape)):
        return jnp.where(mask, value, x)
    old = get_slice_p(x, starts, window=window)
    return set_value_p(x, jnp.where(mask, value, old), starts, window=window)


def _align(op: str, value: Array, selection: Selection) -> Array:
    """``value`` as the primitives take it: with one axis for each axis of the window.

    The user's value broadcasts to the shape of ``x[index]``, which lacks the axes that integers
    index and has the ones that None adds. The broadcast itself is left to the primitive.
    """
    wanted = selection.shape
    if unknown := {traced.axis for traced in selection.traced_slices}:
        wanted = tuple(None if i in unknown else n for i, n in zip(selection.source_axes, wanted))
    aligned = _on_window_axes(_padded_shape(op, value.shape, wanted), selection)
    return value if value.shape == aligned else value.reshape(aligned)


def _padded_shape(op: str, given: Shape, wanted: Shape, note: str = "") -> Shape:
    """A value's shape at the rank of ``wanted``, to which it must broadcast. None is any length.

    NumPy lets a value have more axes than its destination, if the extra ones have length one.
    """
    shape = (1,) * (len(wanted) - len(given)) + given
    while len(shape) > len(wanted) and shape[0] == 1:
        shape = shape[1:]
    fits = all(m is None or n in (1, m) for n, m in zip(shape, wanted))
    if len(shape) > len(wanted) or not fits:
        raise ValueError(
            f"{op}: the value must broadcast to the selection's shape {wanted}, got {given}{note}"
        )
    return shape


def _on_window_axes(shape: Shape, selection: Selection) -> Shape:
    """From a length for each axis of ``x[index]``, one for each axis of the window."""
    length_on = dict(zip(selection.source_axes, shape))
    return tuple(length_on.get(axis, 1) for axis in range(len(selection.window)))
