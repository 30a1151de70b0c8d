"""The global norm of gradients that may be sparse, and clipping by that norm."""

import jax
import jax.numpy as jnp
import optax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._jax.pytrees import PyTree
from jaxops.sparse.arithmetic import map_sums
from jaxops.sparse.merging import summed, summed_values
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import (
    assemble,
    changeable_parts,
    is_sparse,
    parts_of,
)


def global_norm(tree: PyTree) -> jax.Array:
    """The L2 norm of all leaves together, with duplicate rows merged first, in float32 or wider.

    Args:
        tree: A tree of arrays and `SelectedRows`.

    Returns:
        A scalar, which is what ``optax.tree.norm`` gives for the dense tree.

    Example:
        >>> jaxops.optim.global_norm(jaxops.SelectedRows([1, 1], 4, [3.0, 4.0]))
        Array(7., dtype=float32)
    """
    leaves = jax.tree.leaves(tree, is_sparse)
    return _norm([summed(parts_of("global_norm", g)) if is_sparse(g) else g for g in leaves])


def _norm(merged: list[jax.Array | Parts]) -> jax.Array:
    arrays = [summed_values(g) if isinstance(g, Parts) else g for g in merged]
    sums = [
        jnp.square(jnp.abs(x).astype(accumulator_dtype(jnp.abs(x).dtype))).sum() for x in arrays
    ]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.sqrt(sum(sums))


def clip_by_global_norm(max_norm: jax.typing.ArrayLike) -> optax.GradientTransformation:
    """``optax.clip_by_global_norm`` for gradients that may be `SelectedRows`.

    If the `global_norm` exceeds ``max_norm``, every gradient is multiplied by ``max_norm / norm``.
    Sparse gradients are returned with their duplicate rows summed, so the optimizer that follows
    does not sort them again.

    Args:
        max_norm: The largest norm that passes unchanged.

    Returns:
        A transformation without a state.

    Example:
        >>> clip = jaxops.optim.clip_by_global_norm(1.0)
        >>> clip.update(jaxops.SelectedRows([1, 1], 2, [3.0, 1.0]), clip.init(None))[0].to_dense()
        Array([0., 1.], dtype=float32)
    """

    def update(grads: PyTree, params: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(grads, is_sparse)
        op = "clip_by_global_norm"
        # Duplicates are summed first, and not yet rounded to a 16-bit dtype.
        sums = [summed(changeable_parts(op, g)) if is_sparse(g) else g for g in leaves]
        norm = _norm(sums)
        factor = jnp.where(norm < max_norm, 1, jnp.asarray(max_norm, norm.dtype) / norm)

        def scale(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
            wide = accumulator_dtype(dtype)
            return (jnp.asarray(x, wide) * factor.astype(wide)).astype(dtype)

        def clip(total: PyTree, g: PyTree) -> PyTree:
            if is_sparse(g):
                return assemble(map_sums(lambda value: scale(value, g.dtype), total))
            return scale(total, jnp.result_type(g))

        return jax.tree.unflatten(tree, map(clip, sums, leaves))

    return optax.stateless(update)
