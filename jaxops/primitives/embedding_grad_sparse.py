"""The gradient of a lookup as rows and values, one slot for each id."""

from functools import partial
from typing import Any

import jax
from jax.core import ShapedArray

from jaxops._primitive import define
from jaxops._sharding import result_type, spec, unsplit
from jaxops.lowering import embedding
from jaxops.lowering.rows import masked


@partial(jax.jit, static_argnums=(2, 3), inline=True)
def slots(
    ids: jax.Array, out_grad: jax.Array, height: int, padding_idx: int
) -> tuple[jax.Array, jax.Array]:
    """The rows are found outside the primitive, so that they never depend on ``out_grad``."""
    rows = embedding.gradient_rows(unsplit(ids, ids.ndim), height, padding_idx)
    return rows.ravel(), embedding_grad_sparse_p(rows, out_grad, height=height)


def _infer(rows: ShapedArray, out_grad: ShapedArray, *, height: int) -> ShapedArray:
    row, columns = out_grad.shape[rows.ndim :], spec(out_grad)[rows.ndim :]
    return result_type(out_grad, (rows.size, *row), out_grad.dtype, (None, *columns), beside=rows)


def _transpose(ct: jax.Array, rows: jax.Array, out_grad: Any, *, height: int) -> Any:
    return None, masked(rows < height, ct.reshape(out_grad.aval.shape))


# No kernel: this is a mask, which XLA fuses into whatever computes `out_grad`.
embedding_grad_sparse_p = define(
    "embedding_grad_sparse",
    infer=_infer,
    xla=embedding.embedding_grad_sparse,
    linear=(1,),
    transpose=_transpose,
)
