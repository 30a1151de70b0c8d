"""Reading and writing through a strided view of a flat holder."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.interpreters import ad

from jaxops._primitive import define
from jaxops._sharding import result_type, spec
from jaxops._slices import View
from jaxops.lowering import view as lowering
from jaxops.lowering.set_value import positions
from jaxops.primitives.checks import check_height
from jaxops.primitives.embedding import add_rows_p
from jaxops.primitives.set_value import check_value, unbroadcast, zero_for


def check_inside(op: str, holder_shape: tuple[Any, ...], view: View) -> None:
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


def _read_infer(holder: ShapedArray, *, view: View) -> ShapedArray:
    check_inside("read_view", holder.shape, view)
    return result_type(holder, view.dims, holder.dtype)


def _read_transpose(ct: jax.Array, holder: Any, *, view: View) -> tuple[jax.Array]:
    zeros = ad.zeros_like_aval(holder.aval)
    if 0 in view.dims:
        return (zeros,)  # type: ignore[return-value]
    view = view._replace(dims=tuple(n if s != 0 else 1 for n, s in zip(view.dims, view.strides)))
    ct = unbroadcast(ct, view.dims)
    if not view.overlaps():
        return (write_view_p(zeros, ct, view=view),)
    check_height("the gradient of an overlapping view", holder.aval.size)
    return (add_rows_p(zeros, positions(view, jnp.int32).ravel(), ct.ravel(), merged=False),)


read_view_p = define(
    "read_view",
    infer=_read_infer,
    xla=lowering.read_view,
    kernel="strided.read_view",
    linear=(0,),
    transpose=_read_transpose,
)


def _write_infer(holder: ShapedArray, value: ShapedArray, *, view: View) -> ShapedArray:
    check_inside("write_view", holder.shape, view)
    check_value("write_view", holder, value, view.dims)
    if view.overlaps():
        raise ValueError(
            f"write_view: cannot write through a view whose elements overlap, got dims "
            f"{view.dims} with strides {view.strides}. Call .contiguous() first."
        )
    return result_type(holder, holder.shape, holder.dtype, spec(holder), beside=value)


def _write_transpose(ct: jax.Array, holder: Any, value: Any, *, view: View) -> tuple[Any, Any]:
    holder_ct = value_ct = None
    if ad.is_undefined_primal(holder):
        holder_ct = write_view_p(ct, zero_for(ct, len(view.dims)), view=view)
    if ad.is_undefined_primal(value):
        value_ct = unbroadcast(read_view_p(ct, view=view), value.aval.shape)
    return holder_ct, value_ct


write_view_p = define(
    "write_view",
    infer=_write_infer,
    xla=lowering.write_view,
    kernel="strided.write_view",
    linear=(0, 1),
    transpose=_write_transpose,
)
