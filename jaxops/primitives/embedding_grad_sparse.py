"""The gradient of a lookup as rows and values, one slot for each id."""

from functools import partial

import jax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._base.rows import gradient_rows, masked
from jaxops._jax.sharding import result_type, spec, unsplit
from jaxops.primitives.core.define import define
from jaxops.primitives.core.dispatch import XLA


@partial(jax.jit, static_argnums=(2, 3), inline=True)
def gradient_slots(
    ids: jax.Array, out_grad: jax.Array, height: int, padding_idx: int
) -> tuple[jax.Array, jax.Array]:
    """The rows are found outside the primitive, so that they never depend on ``out_grad``."""
    rows = gradient_rows(unsplit(ids, ids.ndim), height, padding_idx)
    return rows.ravel(), embedding_grad_sparse_p(rows, out_grad, height=height)


def _embedding_grad_sparse_abstract_eval(
    rows: ShapedArray, out_grad: ShapedArray, *, height: int
) -> ShapedArray:
    row, columns = out_grad.shape[rows.ndim :], spec(out_grad)[rows.ndim :]
    return result_type(out_grad, (rows.size, *row), out_grad.dtype, (None, *columns), beside=rows)


def _embedding_grad_sparse_transpose(
    ct: jax.Array, rows: jax.Array, out_grad: ad.UndefinedPrimal, *, height: int
) -> tuple[None, jax.Array]:
    return None, masked(rows < height, ct.reshape(out_grad.aval.shape))


# No kernel: this is a mask, which XLA fuses into whatever computes `out_grad`.
embedding_grad_sparse_p = define(
    "embedding_grad_sparse",
    abstract_eval=_embedding_grad_sparse_abstract_eval,
    implementations=(XLA,),
    linear=(1,),
    transpose=_embedding_grad_sparse_transpose,
)
