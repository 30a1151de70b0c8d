"""Pairing gradients with their parameters."""

import jax

from jaxops._base.pytrees import PyTree
from jaxops.selected_rows import is_sparse


def params_of(grads: PyTree, params: PyTree) -> list[jax.Array | None]:
    """The parameter of each leaf of ``grads``, or None if there are no parameters.

    They are matched by path, because the parameters may have leaves where the gradient has None,
    as an Equinox model does.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(grads, is_sparse)]
    if params is None:
        return [None] * len(paths)
    found = dict(jax.tree.leaves_with_path(params))
    for path in paths:
        if path not in found:
            raise ValueError(f"There is a gradient but no params{jax.tree_util.keystr(path)}")
    return [found[path] for path in paths]
