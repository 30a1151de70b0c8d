"""Writing through a strided view of a flat holder. Its transpose in the value is `read_view`."""

import jax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._base.checks import check_assigned_value, check_view_in_holder
from jaxops._base.slices import View
from jaxops._jax.extending import MaybeLinear
from jaxops._jax.sharding import result_type, spec
from jaxops.primitives import read_view
from jaxops.primitives.core.broadcasting import unbroadcast, zero_for
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA


def _write_view_abstract_eval(
    holder: ShapedArray, value: ShapedArray, *, view: View
) -> ShapedArray:
    check_view_in_holder("write_view", holder.shape, view)
    check_assigned_value("write_view", holder, value, view.dims)
    if view.overlaps():
        raise ValueError(
            f"write_view: cannot write through a view whose elements overlap, got dims "
            f"{view.dims} with strides {view.strides}. Call .contiguous() first."
        )
    return result_type(holder, holder.shape, holder.dtype, spec(holder), beside=value)


def _write_view_transpose(
    ct: jax.Array, holder: MaybeLinear, value: MaybeLinear, *, view: View
) -> tuple[jax.Array | None, jax.Array | None]:
    holder_ct = value_ct = None
    if isinstance(holder, ad.UndefinedPrimal):
        holder_ct = write_view_p(ct, zero_for(ct, len(view.dims)), view=view)
    if isinstance(value, ad.UndefinedPrimal):
        value_ct = unbroadcast(read_view.read_view_p(ct, view=view), value.aval.shape)
    return holder_ct, value_ct


write_view_p = define(
    "write_view",
    abstract_eval=_write_view_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    linear=(0, 1),
    transpose=_write_view_transpose,
)
