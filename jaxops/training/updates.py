"""Adding an optimizer's updates to the parameters."""

import jax
import optax

from jaxops._frontend.x64 import check_survives_narrowing
from jaxops._jax.pytrees import PyTree, SameTree
from jaxops.sparse.selected_rows import is_sparse


def apply_updates(params: SameTree, updates: PyTree) -> SameTree:
    """``optax.apply_updates``, but a ``None`` update leaves its parameter, array or not, as it is.

    So it also stands in for ``equinox.apply_updates``, which cannot take a `SelectedRows`. Such an
    update is added to the touched rows alone, in place if the step is jitted and donates the table.

    Args:
        params: A pytree, such as an Equinox model.
        updates: A pytree of the same structure, of arrays and `SelectedRows`. ``None`` may stand
            for any leaf or subtree.

    Returns:
        The updated parameters, each in the dtype that it had.

    Raises:
        ValueError: If the structures differ, or a `SelectedRows` has not the shape of its table.

    Example:
        >>> updates = {"table": jaxops.SelectedRows([1], 3, [5.0]), "mode": None}
        >>> jaxops.apply_updates({"table": jnp.ones(3), "mode": "mean"}, updates)
        {'mode': 'mean', 'table': Array([1., 6., 1.], dtype=float32)}
    """

    def apply(update: PyTree, param: PyTree) -> PyTree:
        if update is None:
            return param
        if not is_sparse(update):
            check_survives_narrowing("apply_updates", "a parameter", param)
            check_survives_narrowing("apply_updates", "an update", update)
        return optax.apply_updates(param, update)

    return jax.tree.map(apply, updates, params, is_leaf=lambda x: x is None or is_sparse(x))
