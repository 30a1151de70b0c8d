"""Overwriting rows of tables, and resetting the optimizer's state for those rows."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops._frontend.frameworks import holds_equinox_model
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.optim._accumulate import ACCUMULATE_STATES, without_rows
from jaxops.optim._catch_up import by_parameter
from jaxops.optim._catch_up.missed_steps import Rows
from jaxops.optim._lagging import CURRENT, CatchUpState
from jaxops.optim._lazy.step_counts import with_counts_like, without_counts
from jaxops.optim._lazy.transformation import lazy_update
from jaxops.optim._owners import map_tags, owners_within, set_tags
from jaxops.optim._row_states import find_row_states
from jaxops.optim._trees import replace_leaves, states_within
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import assemble


class RowArrays(NamedTuple):
    """Some tables, and for each table the state arrays that have an entry for each of its rows."""

    tables: list[jax.Array]
    states: list[list[jax.Array]]


class RowWriter:
    """Overwrites rows of the tables at ``paths``. The caller must set the tags of `with_owners`.

    Attributes:
        arrays: The tables and their state arrays, before any write.
        numbers: For each array of ``arrays.states``, its index among the leaves of the state.
    """

    def __init__(
        self,
        op: str,
        opt: optax.GradientTransformation,
        params: PyTree,
        state: PyTree,
        paths: list[KeyPath],
    ) -> None:
        self._params, self._state, self._paths = params, state, paths
        self._init = partial(_init_now, op, opt, params, state, paths)
        by_path, leaves = dict(jax.tree.leaves_with_path(params)), jax.tree.leaves(state)
        tables = {path: jnp.asarray(by_path[path]) for path in paths}
        tags = jax.tree.leaves([x.tags for x in owners_within(numbered(state))])
        found = find_row_states(op, self._init, tables, state)
        self.numbers = [[number for number in own if number not in tags] for own in found]
        self.arrays = RowArrays(
            list(tables.values()), jax.tree.map(leaves.__getitem__, self.numbers)
        )

    def write(self, arrays: RowArrays, changes: list[Parts]) -> RowArrays:
        """Write ``changes`` into the tables, and reset the state of their rows.

        This reuses `lazy_update`, with the new values as the gradient and ``arrays`` as the state.
        """
        catching_up = states_within(numbered(self._state), CatchUpState)
        marked_steps = jax.tree.leaves([x.row_marks.step for x in catching_up])

        def first_seen(values: list[jax.Array]) -> RowArrays:
            fresh = jax.tree.leaves(self._init(values))
            return RowArrays(values, jax.tree.map(fresh.__getitem__, self.numbers))

        def overwrite(values: PyTree, old: RowArrays, _: PyTree = None) -> PyTree:
            fresh = first_seen(values).states
            return values, RowArrays(
                values, jax.tree.map(keeping_current, self.numbers, fresh, old.states)
            )

        def keeping_current(number: int, new: jax.Array, old: jax.Array) -> jax.Array:
            """Keep a `CURRENT` mark, because either all rows of a table have it or none does."""
            return jnp.where(old == CURRENT, old, new) if number in marked_steps else new

        tx = optax.GradientTransformation(first_seen, overwrite)  # type: ignore[arg-type]
        values = [assemble(x).astype(table.dtype) for x, table in zip(changes, arrays.tables)]
        return lazy_update(tx, values, arrays)[1]

    def finish(self, arrays: RowArrays, written: list[Parts]) -> tuple[PyTree, PyTree]:
        """Put ``arrays`` back, and drop any gradients accumulated for the ``written`` rows."""
        tree: TreeDef
        leaves, tree = jax.tree.flatten(without_rows(self._state, dict(zip(self._paths, written))))
        for number, x in zip(jax.tree.leaves(self.numbers), jax.tree.leaves(arrays.states)):
            leaves[number] = x
        params = replace_leaves(self._params, dict(zip(self._paths, arrays.tables)))
        return params, tree.unflatten(leaves)


def write_new_rows(
    op: str,
    opt: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    changes: Mapping[KeyPath, Parts],
) -> tuple[PyTree, PyTree]:
    """Write ``changes``, each with distinct rows, and return the parameters and the state."""
    writer, parts = RowWriter(op, opt, params, state, list(changes)), list(changes.values())
    params, state = writer.finish(writer.write(writer.arrays, parts), parts)
    return params, map_tags(state, changes, lambda tags, x: set_tags(tags, x.rows, np.uint32(0)))


def numbered(state: PyTree) -> PyTree:
    """Replace each leaf of ``state`` with its index among the leaves."""
    leaves, tree = jax.tree.flatten(state)
    return jax.tree.unflatten(tree, range(len(leaves)))


def trained_part(params: PyTree) -> PyTree:
    """The part of ``params`` that ``opt.init`` takes: for Equinox, only the inexact arrays."""
    if not holds_equinox_model(params):
        return params
    import equinox

    return equinox.filter(params, equinox.is_inexact_array)


def _init_now(
    op: str,
    opt: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    paths: list[KeyPath],
    tables: list[jax.Array],
) -> PyTree:
    """A state like ``state``, in which the rows of these tables are first seen at this step."""
    params = trained_part(replace_leaves(params, dict(zip(paths, tables))))
    initial = without_counts(opt.init(params))  # The tables may have been widened to float32.
    expected: TreeDef = jax.tree.structure(initial)
    if expected != jax.tree.structure(without_counts(state)):
        raise ValueError(
            f"{op}: the state must have the structure that opt.init(params) gives. Pass the whole "
            "optimizer. If an Equinox model is partly frozen, pass only the trained half. Restore "
            "a checkpoint with opt.init(params) as the target. For an nnx.Optimizer, call "
            f"jaxops.nnx.{op}. Expected {expected}, got {jax.tree.structure(state)}"
        )
    return _as_of(with_counts_like(state, initial), state, dict(zip(paths, tables)))


def _as_of(initial: PyTree, state: PyTree, tables: Mapping[KeyPath, jax.Array]) -> PyTree:
    """Copy into ``initial`` what ``init`` cannot know: the latest step and gradient shapes."""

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
