"""Reading a strided view of a flat holder. Its transpose is `write_view`, unless it overlaps."""

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._base.checks import check_height, check_view_in_holder
from jaxops._base.positions import positions
from jaxops._base.slices import View
from jaxops._jax.sharding import result_type
from jaxops.primitives import write_view
from jaxops.primitives.add_rows import add_to_zeros
from jaxops.primitives.core.broadcasting import unbroadcast
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import PALLAS, XLA


def _read_view_abstract_eval(holder: ShapedArray, *, view: View) -> ShapedArray:
    check_view_in_holder("read_view", holder.shape, view)
    return result_type(holder, view.dims, holder.dtype)


def _read_view_transpose(
    ct: jax.Array, holder: ad.UndefinedPrimal, *, view: View
) -> tuple[jax.Array]:
    zeros = ad.zeros_like_aval(holder.aval)
    if 0 in view.dims:
        return (zeros,)  # type: ignore[return-value]
    view = view._replace(dims=tuple(n if s != 0 else 1 for n, s in zip(view.dims, view.strides)))
    ct = unbroadcast(ct, view.dims)
    if not view.overlaps():
        return (write_view.write_view_p(zeros, ct, view=view),)
    check_height("the gradient of an overlapping view", holder.aval.size)
    return (add_to_zeros(zeros, positions(view, jnp.int32).ravel(), ct.ravel()),)


read_view_p = define(
    "read_view",
    abstract_eval=_read_view_abstract_eval,
    implementations=(PALLAS, XLA),
    linear=(0,),
    transpose=_read_view_transpose,
)
