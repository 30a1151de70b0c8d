"""Decoding log-quantized codes."""

from collections.abc import Callable
from functools import partial

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.log_codes import LogCodec
from jaxops._jax.sharding import per_shard, result_type, spec
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA


def _dequantize_log_abstract_eval(
    codes: ShapedArray, codec: LogCodec, *, nan_past_end: bool
) -> ShapedArray:
    codec.check("dequantize_log", codes)
    return result_type(codes, codes.shape, codec.dictionary.dtype, spec(codes), beside=codec)


def _dequantize_log_reference(
    codes: jax.Array, codec: LogCodec, *, nan_past_end: bool
) -> jax.Array:
    return codec.decode(codes)


def _dequantize_log_batch_rule(
    mapped: tuple[bool, LogCodec], *operands: jax.Array | LogCodec, **params: bool
) -> jax.Array | None:
    return None if any(mapped[1]) else dequantize_log_p(*operands, **params)


def _dequantize_log_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    codes: jax.Array,
    codec: LogCodec,
    **params: bool,
) -> jax.Array:
    split = P(*spec(codes))
    return per_shard(partial(local, **params), mesh, (split, P()), split)(codes, codec)


dequantize_log_p = define(
    "dequantize_log",
    abstract_eval=_dequantize_log_abstract_eval,
    implementations=(PALLAS, NATIVE, XLA),
    linear=(1,),
    tangent_params=(("nan_past_end", False),),
    reference=_dequantize_log_reference,
    batch=_dequantize_log_batch_rule,
    shard=_dequantize_log_shard_rule,
)
