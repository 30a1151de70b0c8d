"""A `CatchUpState`, taken apart into the `Rows` of each parameter and put together again."""

from collections.abc import Mapping

import jax
import optax

from jaxops._jax.pytrees import KeyPath, PyTree, SameTree, TreeDef
from jaxops.optim._catch_up.missed_steps import Clock, Rows
from jaxops.optim._lagging import CatchUpState
from jaxops.optim._lazy.step_counts import step_counts


def rows_by_path(
    state: CatchUpState, params: Mapping[KeyPath, jax.Array | None]
) -> dict[KeyPath, Rows]:
    """The rows of every parameter that the state has, in the order of its leaves."""
    momenta, averages = _moment_fields(state.inner_state)
    paths = [path for path, _ in jax.tree.leaves_with_path(state.row_marks.step)]
    fields: TreeDef = jax.tree.structure(state.latest)
    marks = zip(*map(jax.tree.leaves, fields.flatten_up_to(state.row_marks)))
    trees = [jax.tree.leaves(getattr(state.inner_state[i], name)) for i, name in momenta + averages]
    moments = [tuple(leaves[n] for leaves in trees) for n in range(len(paths))]
    return {
        path: Rows(
            params.get(path),
            own[0] if momenta else None,
            own[len(momenta) :],
            fields.unflatten(mark),
        )
        for path, own, mark in zip(paths, moments, marks)
    }


def with_rows(state: CatchUpState, rows: Mapping[KeyPath, Rows]) -> CatchUpState:
    """The inverse of `rows_by_path`."""
    tree: TreeDef = jax.tree.structure(state.row_marks.step)
    momenta, averages = _moment_fields(state.inner_state)
    parts = list(state.inner_state)
    moments = [jax.tree.leaves((x.momentum, x.averages)) for x in rows.values()]
    for number, (i, name) in enumerate(momenta + averages):
        parts[i] = parts[i]._replace(**{name: tree.unflatten(own[number] for own in moments)})
    marks = jax.tree.map(
        lambda _, *vectors: tree.unflatten(vectors), state.latest, *(x.mark for x in rows.values())
    )
    return state._replace(inner_state=tuple(parts), row_marks=marks)


def clocks_by_path(state: CatchUpState, paths: list[KeyPath]) -> dict[KeyPath, Clock]:
    adam = (part.count for part in state.inner_state if isinstance(part, optax.ScaleByAdamState))
    count = next(adam, None)
    latest = of_each(state.latest, state, paths)
    return {path: Clock(latest[path], state.constants, count) for path in paths}  # type: ignore[arg-type]


def of_each(tree: SameTree, state: CatchUpState, paths: list[KeyPath]) -> dict[KeyPath, SameTree]:
    """The entries of ``tree`` for each of the parameters at ``paths``.

    With a mask for weight decay, a leaf is a vector with an entry for each parameter. A scalar leaf
    is shared by all.
    """
    index = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(state.row_marks.step))}

    def of_one(path: KeyPath) -> SameTree:
        return jax.tree.map(lambda x: x[index[path]] if x.ndim else x, tree)

    return {path: of_one(path) for path in paths}


def rounding_counts(state: CatchUpState) -> tuple[jax.Array, ...]:
    """The step counts that seed stochastic rounding."""
    return step_counts(state.inner_state) or (state.latest.step,)


def _moment_fields(inner_state: PyTree) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """The ``(index in the chain, field name)`` of the momentum, and of the other moments."""
    momenta: list[tuple[int, str]] = []
    averages: list[tuple[int, str]] = []
    for i, part in enumerate(inner_state):
        for name in ("nu", "mu", "trace"):
            if name in part._fields:
                moves_rows = name == "trace" or (
                    name == "mu" and isinstance(part, optax.ScaleByAdamState)
                )
                (momenta if moves_rows else averages).append((i, name))
    return momenta, averages
