"""Pooling each sequence of a ragged array."""

from jax.core import ShapedArray

from jaxops._primitive import define
from jaxops._sharding import result_type, spec
from jaxops.lowering import sequence_pool
from jaxops.primitives import checks


def _infer(x: ShapedArray, offsets: ShapedArray, *, mode: str) -> ShapedArray:
    checks.check_offsets("sequence_pool", offsets)
    checks.check_poolable("sequence_pool", x.dtype, mode)
    shape = (offsets.size - 1, *x.shape[1:])
    return result_type(x, shape, x.dtype, (None, *spec(x)[1:]), beside=offsets)


sequence_pool_p = define(
    "sequence_pool",
    infer=_infer,
    xla=sequence_pool.sequence_pool,
    kernel="pooling.sequence_pool",
    reference=sequence_pool.sequence_pool,
)
