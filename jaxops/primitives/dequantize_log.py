"""Decoding log-quantized codes."""

from collections.abc import Callable
from functools import partial

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxops._base.checks import decoded_dtype
from jaxops._base.log_codes import decode
from jaxops._jax.sharding import per_shard, result_type, spec
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import NATIVE, PALLAS, XLA


def _dequantize_log_abstract_eval(
    codes: ShapedArray, dictionary: ShapedArray, *, nan_past_end: bool
) -> ShapedArray:
    dtype = decoded_dtype("dequantize_log", codes, dictionary)
    return result_type(codes, codes.shape, dtype, spec(codes), beside=dictionary)


def _dequantize_log_reference(
    codes: jax.Array, dictionary: jax.Array, *, nan_past_end: bool
) -> jax.Array:
    return decode(codes, dictionary)


def _dequantize_log_batch_rule(
    mapped: tuple[bool, bool], *operands: jax.Array, **params: bool
) -> jax.Array | None:
    return None if mapped[1] else dequantize_log_p(*operands, **params)


def _dequantize_log_shard_rule(
    local: Callable[..., jax.Array],
    mesh: AbstractMesh,
    codes: jax.Array,
    dictionary: jax.Array,
    **params: bool,
) -> jax.Array:
    split = P(*spec(codes))
    return per_shard(partial(local, **params), mesh, (split, P()), split)(codes, dictionary)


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
