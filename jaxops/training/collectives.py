"""Sums and means across devices, for trees whose leaves may be `SelectedRows`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._jax import sharding
from jaxops._jax.pytrees import SameTree
from jaxops.sparse.arithmetic import scale
from jaxops.sparse.merging import merged_when_read, unmerged
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import SelectedRows, assemble, changeable_parts, is_sparse


def psum(tree: SameTree, axis_name: Hashable) -> SameTree:
    """``lax.psum``, in which a `SelectedRows` gathers every device's slots.

    The traffic follows the batch, and not the height. Like ``jax.grad``, `grad` inside
    ``shard_map`` has already summed over the axes on which a table is replicated, unless
    ``check_vma`` is off or the table was ``pcast`` to varying.

    Args:
        tree: A tree of arrays and `SelectedRows`.
        axis_name: The ``shard_map`` or ``vmap`` axis to sum over, or a tuple of them.

    Returns:
        The sums, in a tree of the same structure. A `SelectedRows` is merged, in as many slots as
        all devices had.

    Raises:
        NameError: If no enclosing transformation has such an axis.

    Example:
        >>> total = lambda rows: jaxops.psum(jaxops.SelectedRows(rows, 4, jnp.ones(2)), "i")
        >>> jax.vmap(total, axis_name="i")(jnp.array([[0, 2], [2, 3]])).to_dense()[0]
        Array([1., 0., 2., 1.], dtype=float32)
    """

    def total(x: jax.Array | SelectedRows) -> jax.Array | SelectedRows:
        if not is_sparse(x):
            return lax.psum(x, axis_name)
        return assemble(merged_when_read(_all_slots(changeable_parts("psum", x), axis_name)))

    return jax.tree.map(total, tree, is_leaf=is_sparse)


def pmean(tree: SameTree, axis_name: Hashable) -> SameTree:
    """`psum`, divided by the number of devices.

    Args:
        tree: A tree of arrays and `SelectedRows`.
        axis_name: The ``shard_map`` or ``vmap`` axis to average over, or a tuple of them.

    Returns:
        The means, in a tree of the same structure.

    Raises:
        NameError: If no enclosing transformation has such an axis.
    """
    count = lax.axis_size(axis_name)

    def mean(x: jax.Array | SelectedRows) -> jax.Array | SelectedRows:
        if not is_sparse(x):
            return lax.psum(x, axis_name) / count
        slots = _all_slots(changeable_parts("pmean", x), axis_name)
        return assemble(merged_when_read(scale(jnp.divide, slots, count)))

    return jax.tree.map(mean, tree, is_leaf=is_sparse)


def _all_slots(x: Parts, axis_name: Hashable) -> Parts:
    x = unmerged(x)
    for axis in axis_name if isinstance(axis_name, tuple | list) else (axis_name,):
        is_tracked, varying = (
            axis in sharding.varying(lax.axis_index(axis)),
            sharding.varying(x.rows, x.value),
        )
        if is_tracked and axis not in varying:
            x = scale(jnp.multiply, x, lax.axis_size(axis))
            continue
        leaves = [sharding.vary_over(leaf, varying) for leaf in (x.rows, x.value)]
        to = "invarying" if is_tracked else "varying"
        rows, value = (
            lax.all_gather(leaf, axis, axis=x.rows.ndim - 1, tiled=True, to=to) for leaf in leaves
        )
        role, step = (n if isinstance(n, int) else lax.pmax(n, axis) for n in (x.role, x.step))
        x = Parts(rows, x.height, value, role, step, x.levels)  # type: ignore[arg-type]
    return x
