"""Handing sparse gradients to transformations that only take arrays."""

import jax
import jax.numpy as jnp
import optax

from jaxops._jax.pytrees import PyTree
from jaxops.optim._trees import params_of
from jaxops.sparse.arithmetic import add_to_dense, to_dense
from jaxops.sparse.selected_rows import (
    SelectedRows,
    changeable_parts,
    is_sparse,
)


def densify() -> optax.GradientTransformation:
    """Convert sparse gradients to dense ones, so that the rest of a chain behaves as in optax.

    The time and memory of a step are then proportional to the size of the table.

    Returns:
        A stateless transformation. If ``update`` is given the parameters, each dense gradient is
        sharded like its parameter.

    Example:
        >>> opt = optax.chain(jaxops.optim.densify(), optax.sgd(1.0, momentum=0.9))
        >>> opt.update(jaxops.SelectedRows([1], 2, [3.0]), opt.init(jnp.ones(2)))[0]
        Array([-0., -3.], dtype=float32)
    """

    def dense(g: jax.Array | SelectedRows, p: jax.Array | None) -> jax.Array:
        if not isinstance(g, SelectedRows):
            return g
        parts = changeable_parts("densify", g)
        return to_dense(parts) if p is None else add_to_dense(jnp.zeros_like(p, g.dtype), parts)

    def update(grads: PyTree, params: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(grads, is_sparse)
        return jax.tree.unflatten(tree, map(dense, leaves, params_of(grads, params)))

    return optax.stateless(update)
