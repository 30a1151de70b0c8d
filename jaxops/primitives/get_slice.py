"""Reading a strided window. Its transpose is `set_value`."""

import jax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._base.positions import Starts
from jaxops._base.slices import Window, window_shape
from jaxops._jax.sharding import result_type, spec
from jaxops.primitives import set_value
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import PALLAS, XLA


def _get_slice_abstract_eval(
    x: ShapedArray, starts: tuple[ShapedArray, ...], *, window: Window
) -> ShapedArray:
    axes = (axis if s.covers(n) else None for axis, s, n in zip(spec(x), window, x.shape))
    return result_type(x, window_shape(window), x.dtype, tuple(axes))


def _get_slice_transpose(
    ct: jax.Array, x: ad.UndefinedPrimal, starts: Starts, *, window: Window
) -> tuple[jax.Array, tuple[None, ...]]:
    x_ct = set_value.set_value_p(ad.zeros_like_aval(x.aval), ct, starts, window=window)
    return x_ct, (None,) * len(starts)


get_slice_p = define(
    "get_slice",
    abstract_eval=_get_slice_abstract_eval,
    implementations=(PALLAS, XLA),
    linear=(0,),
    transpose=_get_slice_transpose,
)
