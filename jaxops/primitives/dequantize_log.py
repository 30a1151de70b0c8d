"""Decoding log-quantized codes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._primitive import define
from jaxops._sharding import per_shard, result_type, spec
from jaxops.lowering import dequantize_log
from jaxops.primitives.checks import decoded_dtype


def _infer(codes: ShapedArray, dictionary: ShapedArray, *, nan_past_end: bool) -> ShapedArray:
    dtype = decoded_dtype("dequantize_log", codes, dictionary)
    return result_type(codes, codes.shape, dtype, spec(codes), beside=dictionary)


def _reference(codes: jax.Array, dictionary: jax.Array, *, nan_past_end: bool) -> jax.Array:
    return dequantize_log.decode(codes, dictionary)


def _batch(mapped: tuple[bool, bool], *operands: jax.Array, **params: Any) -> jax.Array | None:
    return None if mapped[1] else dequantize_log_p(*operands, **params)


def _shard(
    local: Callable[..., Any], mesh: AbstractMesh, codes: Any, dictionary: Any, **params: Any
) -> jax.Array:
    split = P(*spec(codes))
    return per_shard(partial(local, **params), mesh, (split, P()), split)(codes, dictionary)


dequantize_log_p = define(
    "dequantize_log",
    infer=_infer,
    xla=dequantize_log.dequantize_log,
    kernel="dequantize_log.dequantize_log",
    linear=(1,),
    tangent_params=(("nan_past_end", False),),
    reference=_reference,
    batch=_batch,
    shard=_shard,
)
