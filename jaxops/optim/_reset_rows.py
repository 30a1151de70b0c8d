"""Giving rows of a table to new ids, in the parameters and in the optimizer's state alike."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxops._frontend.frameworks import holds_equinox_model
from jaxops._jax.pytrees import KeyPath, PyTree, SameTree, TreeDef
from jaxops.optim._accumulate import ACCUMULATE_STATES, without_rows
from jaxops.optim._catch_up import by_parameter
from jaxops.optim._catch_up.missed_steps import Rows
from jaxops.optim._lagging import CURRENT, CatchUpState
from jaxops.optim._lazy.step_counts import with_counts_like, without_counts
from jaxops.optim._lazy.transformation import lazy_update
from jaxops.optim._param_ema import with_last_seen
from jaxops.optim._row_states import find_row_states
from jaxops.optim._trees import entries_by_path, replace_leaves, states_within
from jaxops.sparse.merging import first_of_each_row
from jaxops.sparse.selected_rows import SelectedRows, assemble, changeable_parts, is_sparse


def reset_rows(
    opt: optax.GradientTransformation, params: SameTree, state: PyTree, new: PyTree
) -> tuple[SameTree, PyTree]:
    """Overwrite some rows, and give them the state of rows that are first seen now.

    They keep no moment, missed step, weight decay, average or accumulated gradient from before.
    What all rows share, such as a step count, stays. Like a step, this costs only those rows under
    ``jit`` with ``params`` and ``state`` donated.

    Args:
        opt: The optimizer, with all its chains and wrappers.
        params: The parameters, or an Equinox model.
        state: The state of ``opt``.
        new: A tree like ``params``, with a `SelectedRows` for each table to change. The others are
            None or left out, and a dictionary may stand for any node. Each slot sets its row, and
            an empty slot changes nothing. Of several slots with one row, the first counts.

    Returns:
        The parameters and the state, sharded as they were.

    Raises:
        TypeError: If an entry of ``new`` is not a `SelectedRows`.
        ValueError: If ``new`` or ``state`` does not match ``params``, or if the state of ``opt``
            cannot be divided into rows.

    Example:
        >>> opt, table = jaxops.optim.sgd(1.0, momentum=0.5), jnp.zeros(3)
        >>> _, state = opt.update(jnp.ones(3), opt.init(table))
        >>> new = jaxops.SelectedRows([2, -1], 3, [5.0, 5.0])
        >>> table, state = jaxops.optim.reset_rows(opt, table, state, new)
        >>> print(table, state[0].trace)
        [0. 0. 5.] [1. 1. 0.]
    """
    leaves = dict(jax.tree.leaves_with_path(params))
    changes = {
        path: _check_change(path, x, leaves[path])
        for path, x in entries_by_path("reset_rows", "new", new, params).items()
    }
    return write_new_rows("reset_rows", opt, params, with_last_seen(params, state), changes)


def write_new_rows(
    op: str,
    opt: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    changes: Mapping[KeyPath, SelectedRows],
) -> tuple[PyTree, PyTree]:
    """Run as an update whose gradient is the new values, and whose state includes the tables."""
    tree: TreeDef
    paths = list(changes)
    tables, numbers = find_arrays(op, opt, params, state, paths)

    numbered = jax.tree.unflatten(jax.tree.structure(state), range(len(jax.tree.leaves(state))))
    marked_steps = jax.tree.leaves(
        [x.row_marks.step for x in states_within(numbered, CatchUpState)]
    )

    def first_seen(values: list[jax.Array]) -> PyTree:
        fresh = jax.tree.leaves(_init_now(op, opt, params, state, paths, values))
        return values, [[fresh[number] for number in own] for own in numbers]

    def overwrite(values: PyTree, old: PyTree, _: PyTree = None) -> PyTree:
        fresh = jax.tree.map(keeping_current, numbers, first_seen(values)[1], old[1])
        return values, (values, fresh)

    def keeping_current(number: int, new: jax.Array, old: jax.Array) -> jax.Array:
        """Either every row of a table is marked as `CURRENT`, or none is."""
        return jnp.where(old == CURRENT, old, new) if number in marked_steps else new

    tx = optax.GradientTransformation(first_seen, overwrite)  # type: ignore[arg-type]
    leaves, tree = jax.tree.flatten(without_rows(state, changes))
    old = list(tables.values()), [[leaves[number] for number in own] for own in numbers]
    new_values = [changes[path].astype(table.dtype) for path, table in tables.items()]
    _, (new_tables, new_arrays) = lazy_update(tx, new_values, old)
    for number, x in zip(jax.tree.leaves(numbers), jax.tree.leaves(new_arrays)):
        leaves[number] = x
    return replace_leaves(params, dict(zip(paths, new_tables))), tree.unflatten(leaves)


def find_arrays(
    op: str, opt: optax.GradientTransformation, params: PyTree, state: PyTree, paths: list[KeyPath]
) -> tuple[dict[KeyPath, jax.Array], list[list[int]]]:
    """The tables at some paths, and for each the numbers of its leaves of the state."""
    leaves = dict(jax.tree.leaves_with_path(params))
    tables = {path: jnp.asarray(leaves[path]) for path in paths}
    init = partial(_init_now, op, opt, params, state, paths)
    return tables, find_row_states(op, init, tables, state)


def _init_now(
    op: str,
    opt: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    paths: list[KeyPath],
    tables: list[jax.Array],
) -> PyTree:
    """A state like ``state``, in which the rows of these tables are first seen at this step."""
    params = replace_leaves(params, dict(zip(paths, tables)))
    if holds_equinox_model(params):
        import equinox

        params = equinox.filter(params, equinox.is_inexact_array)
    initial = without_counts(opt.init(params))  # The tables may have been widened to float32.
    expected: TreeDef = jax.tree.structure(initial)
    if expected != jax.tree.structure(without_counts(state)):
        raise ValueError(
            f"{op}: the state must have the structure that opt.init(params) gives. Pass the whole "
            "optimizer, and of a partly frozen Equinox model the trained half. Restore a "
            f"checkpoint with opt.init(params) as the target. For an nnx.Optimizer, call "
            f"jaxops.nnx.{op}. Expected {expected}, got {jax.tree.structure(state)}"
        )
    return _as_of(with_counts_like(state, initial), state, dict(zip(paths, tables)))


def _as_of(initial: PyTree, state: PyTree, tables: Mapping[KeyPath, jax.Array]) -> PyTree:
    """``initial``, with what ``init`` cannot know: the time, and the shapes of the gradients."""

    def empty_sum(path: KeyPath, rows: jax.Array, values: jax.Array) -> jax.Array:
        is_dense = path in tables and jnp.ndim(rows) == 1
        return jnp.zeros_like(tables[path], values.dtype) if is_dense else values

    def one(new: PyTree, old: PyTree) -> PyTree:
        if isinstance(old, CatchUpState):
            return by_parameter.with_rows(new, _marked_as_of(new, old))
        if isinstance(old, ACCUMULATE_STATES):
            sums = jax.tree.map_with_path(empty_sum, old.rows, old.values)
            inner_state = _as_of(new.inner_state, old.inner_state, tables)
            return old._replace(values=sums, inner_state=inner_state)
        return new

    kinds = (CatchUpState, *ACCUMULATE_STATES)
    return jax.tree.map(one, initial, state, is_leaf=lambda node: isinstance(node, kinds))


def _marked_as_of(initial: CatchUpState, state: CatchUpState) -> dict[KeyPath, Rows]:
    by_path = by_parameter.rows_by_path(initial, {})
    latest = by_parameter.of_each(state.latest, state, list(by_path))
    return {
        path: x._replace(mark=jax.tree.map(jnp.full_like, x.mark, latest[path]))
        for path, x in by_path.items()
    }


def _check_change(path: KeyPath, change: object, table: jax.Array) -> SelectedRows:
    name = keystr(path)
    if not is_sparse(change):
        raise TypeError(
            f"reset_rows: new{name} must be a SelectedRows(rows, height, values) or None, got "
            f"{type(change).__name__}"
        )
    if change.shape != jnp.shape(table) or change.rows.ndim != 1:
        raise ValueError(
            f"reset_rows: new{name} must have the shape of params{name}, {jnp.shape(table)}, and "
            f"no batch axes; got {change.shape}"
        )
    return assemble(first_of_each_row(changeable_parts("reset_rows", change)))
