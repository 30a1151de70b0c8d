"""Making a table taller, together with its part of the optimizer's state."""

import math
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxops._base.checks import check_height
from jaxops._frontend.arguments import as_array
from jaxops._jax import sharding
from jaxops._jax.pytrees import KeyPath, PyTree, SameTree, TreeDef
from jaxops.optim._owners import map_tags
from jaxops.optim._param_ema import with_last_seen
from jaxops.optim._row_writer import RowWriter, write_new_rows
from jaxops.optim._trees import entries_by_path, replace_leaves
from jaxops.sparse.selected_rows import SelectedRows, parts_of


def grow(
    opt: optax.GradientTransformation, params: SameTree, state: PyTree, new_rows: PyTree
) -> tuple[SameTree, PyTree]:
    """Append rows to tables, and give the new rows a fresh optimizer state, as `reset_rows` does.

    This copies each table that grows, and its state. A jitted step also recompiles for each new
    shape. So grow rarely, and by many rows at a time.

    Args:
        opt: The optimizer, with all its chains and wrappers.
        params: The parameters, or an Equinox model.
        state: The state of ``opt``.
        new_rows: A tree like ``params``, with the rows to append to each table. Other leaves are
            None or left out, and a dictionary may replace any node.

    Returns:
        The parameters and the state, sharded as they were.

    Raises:
        ValueError: If the new number of rows is not a multiple of the number of devices that shard
            them, and as for `reset_rows`.

    Example:
        >>> opt, table = jaxops.optim.adagrad(1.0, 0.5), jnp.zeros(2)
        >>> _, state = opt.update(jnp.ones(2), opt.init(table))
        >>> table, state = jaxops.optim.grow(opt, table, state, jnp.array([7.0]))
        >>> print(table, state[0].sum_of_squares)
        [0. 0. 7.] [1.5 1.5 0.5]
    """
    leaves = dict(jax.tree.leaves_with_path(params))
    appended = {
        path: _check_new_rows(path, x, leaves[path])
        for path, x in entries_by_path("grow", "new_rows", new_rows, params).items()
    }
    before = params, with_last_seen(params, state)
    old = dict(jax.tree.leaves_with_path(before))
    arrays = {path: x for path, x in old.items() if hasattr(x, "shape")}

    def changed_leaves(given: list[jax.Array], rows: list[jax.Array]) -> list[jax.Array | None]:
        params, state = replace_leaves(before, dict(zip(arrays, given)))
        grown = _grow(opt, params, state, dict(zip(appended, rows)))
        after = dict(jax.tree.leaves_with_path(grown))
        return [
            None if after[path] is x else _placed_like(after[path], old[path])
            for path, x in zip(arrays, given)
        ]

    # Under one `jit`, each larger array is allocated once. Unchanged leaves come back as None, so
    # they are not copied.
    results = jax.jit(changed_leaves)(list(arrays.values()), list(appended.values()))
    return replace_leaves(before, {path: x for path, x in zip(arrays, results) if x is not None})


def _grow(
    opt: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    appended: Mapping[KeyPath, jax.Array],
) -> tuple[PyTree, PyTree]:
    """Pad each array that has the rows of a table, and then reset the padding."""
    tree: TreeDef
    writer = RowWriter("grow", opt, params, state, list(appended))
    leaves, tree = jax.tree.flatten(state)
    tables, changes = {}, {}
    for (path, rows), table, own in zip(appended.items(), writer.arrays.tables, writer.numbers):
        height = len(table) + len(rows)
        change = SelectedRows(jnp.arange(len(table), height), height, sharding.unsplit(rows))
        tables[path], changes[path] = _padded(table, len(rows)), parts_of("grow", change)
        for number in own:
            leaves[number] = _padded(leaves[number], len(rows))
    params, state = replace_leaves(params, tables), tree.unflatten(leaves)
    state = map_tags(state, appended, lambda tags, rows: _padded(tags, len(rows)))
    return write_new_rows("grow", opt, params, state, changes)


def _padded(x: jax.Array, count: int) -> jax.Array:
    """Append ``count`` rows. int32 arrays repeat their last row, so that `CURRENT` marks extend."""
    mode = "edge" if x.dtype == jnp.int32 and len(x) else "constant"
    pad = partial(jnp.pad, pad_width=[(0, count)] + [(0, 0)] * (x.ndim - 1), mode=mode)
    return sharding.automatic(pad, sharding.mesh_of(x), x)(x)


def _placed_like(x: jax.Array, old: jax.Array) -> jax.Array:
    """Shard ``x`` like ``old``, since under automatic mesh axes its type has no sharding."""
    placement = None if isinstance(old, jax.core.Tracer) else sharding.on_mesh(old)
    if placement is None or placement.mesh.abstract_mesh.explicit_axes:
        return x
    return jax.lax.with_sharding_constraint(x, placement)


def _check_new_rows(path: KeyPath, given: object, table: jax.Array) -> jax.Array:
    name, shape = keystr(path), jnp.shape(table)
    rows = as_array("grow", f"new_rows{name}", given)
    if not (shape and rows.ndim and rows.shape[1:] == shape[1:]):
        raise ValueError(
            f"grow: new_rows{name} must be rows of params{name}, whose shape is {shape}; got shape "
            f"{rows.shape}"
        )
    height = shape[0] + len(rows)
    check_height("grow", height)
    if (placement := sharding.on_mesh(table)) is not None:
        devices = math.prod(placement.mesh.shape[x] for x in sharding.names(placement.spec[:1]))
        if height % devices:
            raise ValueError(
                f"grow: {devices} devices split the rows of params{name}, so new_rows{name} must "
                f"have a multiple of {devices} rows, got {len(rows)}"
            )
    return rows
