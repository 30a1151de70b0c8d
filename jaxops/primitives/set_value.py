"""Assigning to a strided window, and its transpose: reading one."""

from collections.abc import Callable
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._primitive import define
from jaxops._sharding import per_shard, result_type, spec
from jaxops._slices import Span, Window, counts
from jaxops.lowering import set_value
from jaxops.lowering.set_value import Starts


def check_value(op: str, x: ShapedArray, value: ShapedArray, shape: tuple[Any, ...]) -> None:
    """``value`` must have the dtype of ``x``, and on each axis the given length or length one."""
    if value.dtype != x.dtype:
        raise TypeError(f"{op}: value must have dtype {x.dtype}, got {value.dtype}")
    if value.ndim != len(shape) or any(n not in (1, m) for n, m in zip(value.shape, shape)):
        raise ValueError(f"{op}: value must broadcast to shape {shape}, got {value.shape}")


def zero_for(x: jax.Array, rank: int) -> jax.Array:
    """A zero that broadcasts to any selection of ``x`` with this rank."""
    return ad.zeros_like_aval(result_type(jax.typeof(x), (1,) * rank, x.dtype))  # type: ignore[return-value]


def unbroadcast(ct: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    return ct.sum([axis for axis, n in enumerate(shape) if n != ct.shape[axis]], keepdims=True)


def _set_infer(x: ShapedArray, value: ShapedArray, starts: Any, *, window: Window) -> ShapedArray:
    check_value("set_value", x, value, counts(window))
    return result_type(x, x.shape, x.dtype, spec(x), beside=value)


def _set_transpose(ct: jax.Array, x: Any, value: Any, starts: Starts, *, window: Window) -> Any:
    x_ct = value_ct = None
    if ad.is_undefined_primal(x):
        x_ct = set_value_p(ct, zero_for(ct, ct.ndim), starts, window=window)
    if ad.is_undefined_primal(value):
        value_ct = unbroadcast(get_slice_p(ct, starts, window=window), value.aval.shape)
    return x_ct, value_ct, (None,) * len(starts)


def _set_shard(
    local: Callable[..., Any],
    mesh: AbstractMesh,
    x: jax.Array,
    value: jax.Array,
    starts: Starts,
    *,
    window: Window,
) -> jax.Array | None:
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
    infer=_set_infer,
    xla=set_value.set_value,
    kernel="strided.set_value",
    linear=(0, 1),
    transpose=_set_transpose,
    shard=_set_shard,
)


def _get_infer(x: ShapedArray, starts: Any, *, window: Window) -> ShapedArray:
    axes = (axis if s.covers(n) else None for axis, s, n in zip(spec(x), window, x.shape))
    return result_type(x, counts(window), x.dtype, tuple(axes))


def _get_transpose(ct: jax.Array, x: Any, starts: Starts, *, window: Window) -> Any:
    return set_value_p(ad.zeros_like_aval(x.aval), ct, starts, window=window), (None,) * len(starts)


get_slice_p = define(
    "get_slice",
    infer=_get_infer,
    xla=set_value.get_slice,
    kernel="strided.get_slice",
    linear=(0,),
    transpose=_get_transpose,
)
