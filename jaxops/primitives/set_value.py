"""Assigning to a strided window. Its transpose in the value is `get_slice`."""

from collections.abc import Callable

import jax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.checks import check_assigned_value
from jaxops._base.positions import Starts
from jaxops._base.slices import Span, Window, window_shape
from jaxops._jax.extending import MaybeLinear
from jaxops._jax.sharding import per_shard, result_type, spec
from jaxops.primitives import get_slice
from jaxops.primitives.core.broadcasting import unbroadcast, zero_for
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA


def _set_value_abstract_eval(
    x: ShapedArray, value: ShapedArray, starts: tuple[ShapedArray, ...], *, window: Window
) -> ShapedArray:
    check_assigned_value("set_value", x, value, window_shape(window))
    return result_type(x, x.shape, x.dtype, spec(x), beside=value)


def _set_value_transpose(
    ct: jax.Array, x: MaybeLinear, value: MaybeLinear, starts: Starts, *, window: Window
) -> tuple[jax.Array | None, jax.Array | None, tuple[None, ...]]:
    x_ct = value_ct = None
    if isinstance(x, ad.UndefinedPrimal):
        x_ct = set_value_p(ct, zero_for(ct, ct.ndim), starts, window=window)
    if isinstance(value, ad.UndefinedPrimal):
        value_ct = unbroadcast(get_slice.get_slice_p(ct, starts, window=window), value.aval.shape)
    return x_ct, value_ct, (None,) * len(starts)


def _set_value_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    x: jax.Array,
    value: jax.Array,
    starts: Starts,
    *,
    window: Window,
) -> jax.Array | None:
    """Each shard assigns to its own part, if the window takes the whole of each split axis."""
    axes = spec(x)
    if any(axis and not span.covers(n) for axis, span, n in zip(axes, window, x.shape)):
        return None

    def body(x: jax.Array, value: jax.Array, starts: Starts) -> jax.Array:
        own = tuple(Span(0, n) if axis else span for axis, span, n in zip(axes, window, x.shape))
        return local(x, value, starts, window=own)

    value_axes = (axis if n > 1 else None for axis, n in zip(axes, value.shape))
    in_specs = (P(*axes), P(*value_axes), (P(),) * len(starts))
    return per_shard(body, mesh, in_specs, P(*axes))(x, value, starts)


set_value_p = define(
    "set_value",
    abstract_eval=_set_value_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    linear=(0, 1),
    transpose=_set_value_transpose,
    shard=_set_value_shard_rule,
)
