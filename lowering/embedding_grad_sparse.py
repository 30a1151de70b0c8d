"""The values of a lookup's row-sparse gradient."""

import jax

from jaxops._base.rows import masked
from jaxops._base.target import Target


def embedding_grad_sparse(
    rows: jax.Array, out_grad: jax.Array, *, height: int, target: Target
) -> jax.Array:
    return masked(rows < height, out_grad).reshape(rows.size, *out_grad.shape[rows.ndim :])
