"""The optimizer whose rows lag, and take the steps that they missed when they are next touched."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr
from jax.typing import DTypeLike

from jaxops._base.dtypes import accumulator_dtype
from jaxops._jax import scopes
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.optim._catch_up import by_parameter, passes
from jaxops.optim._catch_up.forecasts import Forecast, Mask
from jaxops.optim._catch_up.missed_steps import (
    moved,
    stamped,
    take_missed_steps,
)
from jaxops.optim._lagging import JUST_STEPPED, CatchUpState, Mark
from jaxops.optim._lazy.precision import with_wide_state
from jaxops.optim._lazy.transformation import Optimizer, lazy_update, sealed
from jaxops.optim._log_sums import LogSum
from jaxops.optim._trees import one_per_row, params_of, scalar_dtype
from jaxops.sparse.parts import Parts
from jaxops.sparse.roles import Role
from jaxops.sparse.selected_rows import assemble, changeable_parts, is_sparse, parts_of


def caught_up(tx: Optimizer, forecast: Forecast) -> Optimizer:
    """Run ``tx`` on the touched rows, after each has taken the steps that it missed."""

    def blank_mark(fill: Callable[[DTypeLike], PyTree], dtype: DTypeLike) -> Mark:
        tails = tuple(fill(dtype) for _ in range(forecast.tail_count))
        log_shrink = LogSum(fill(dtype), fill(dtype)) if forecast.decays else None
        return Mark(fill(jnp.int32), tails, log_shrink)

    def init_rows(params: PyTree) -> PyTree:
        def vectors(dtype: DTypeLike) -> PyTree:
            return jax.tree.map(lambda p: one_per_row(p, 0, dtype), params)

        return tx.init(params), blank_mark(vectors, scalar_dtype(params))

    def init(params: PyTree) -> PyTree:
        # The tails start at zero, and the first update revises them.
        dtype = scalar_dtype(params)
        shape = () if forecast.mask is None else (len(jax.tree.leaves(params)),)
        latest = blank_mark(partial(jnp.zeros, shape), dtype)
        latest = latest._replace(step=jnp.zeros((), jnp.int32))
        inner_state, row_marks = with_wide_state(init_rows)(params)
        return CatchUpState(inner_state, row_marks, latest, forecast.constants(dtype))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        if not isinstance(state, CatchUpState):
            raise TypeError(
                "An optimizer with catch_up=True needs the state from its own init, got a "
                f"{type(state).__name__}. Convert the state of a dense run with "
                "jaxops.optim.from_dense_state."
            )
        if forecast.decays and params is None:
            raise ValueError("update: weight decay needs the parameters, got params=None")
        constants = forecast.constants(state.constants.log_momentum.dtype)
        decays = _selected(forecast.mask, state.row_marks.step, params)
        state = state._replace(constants=constants)
        latest, revision, is_needed = forecast.next_mark(
            state.inner_state, state.latest, constants, decays
        )

        grads = jax.tree.map_with_path(_from_exact_stages, updates, is_leaf=is_sparse)
        sparse = {
            path: parts_of("update", g)
            for path, g in jax.tree.leaves_with_path(grads, is_sparse)
            if is_sparse(g)
        }
        with jax.named_scope(scopes.LAGGING_UPDATE):
            state, moves = _with_dense_rows_current(
                state, params if forecast.decays else None, sparse
            )
            if moves and forecast.decays:
                params = _moved(params, moves)
            updates, rows = lazy_update(
                _on_rows(tx, init_rows, state, latest, sparse),
                grads,
                (state.inner_state, state.row_marks),
                params,
                extra,
                counts=by_parameter.rounding_counts(state),
                last=True,
            )
            after = state._replace(inner_state=rows[0], row_marks=rows[1], latest=latest)
            by_path = by_parameter.rows_by_path(after, {})
            marks = {path: by_path[path].mark for path in sparse}
            for path, mark in passes.revise(state, latest, revision, is_needed, marks).items():
                by_path[path] = by_path[path]._replace(mark=mark)
        updates = jax.tree.map(_as_final, _moved(updates, moves))
        return sealed(updates), by_parameter.with_rows(after, by_path)

    return optax.GradientTransformationExtraArgs(init, update)


def _from_exact_stages(path: KeyPath, g: PyTree) -> PyTree:
    """Refuse a gradient from an earlier lazy stage that omitted rows which optax would move."""
    if not is_sparse(g):
        return g
    parts = changeable_parts("update", g)
    if not isinstance(parts.role, Role):
        is_lazy = parts.role == Role.LAZY.value
        return assemble(replace(parts.nan_if(is_lazy), role=Role.PLAIN))
    if parts.role is Role.LAZY:
        raise ValueError(
            "An optimizer with catch_up=True cannot give the dense result for "
            f"params{keystr(path)}. An earlier stage of the chain, such as a momentum or "
            "lazy(optax.add_decayed_weights(...)), changes rows that have no gradient, and the "
            "steps that a row misses do not pass through that stage. For weight decay, use "
            "jaxops.optim.adamw(..., catch_up=True). Otherwise put jaxops.optim.densify() first, "
            "or do without catch_up."
        )
    return g


def _with_dense_rows_current(
    state: CatchUpState, params: PyTree, sparse: Collection[KeyPath]
) -> tuple[CatchUpState, dict[KeyPath, jax.Array]]:
    """Catch up the parameters with dense gradients, in case their gradients were sparse before.

    Returns the new state, and how far each of those parameters moves. This has no work to do right
    after `catch_up` of every row.
    """
    by_path = by_parameter.rows_by_path(state, dict(jax.tree.leaves_with_path(params)))
    dense = {path: x for path, x in by_path.items() if path not in sparse and passes.may_lag(x)}
    starts = {}
    for path, x in dense.items():
        like = jax.tree.leaves((x.param, x.momentum, x.averages))[0]
        wide = accumulator_dtype(like.dtype)
        starts[path] = jnp.zeros_like(like, wide) if x.param is None else jnp.asarray(x.param, wide)
    current = passes.make_current(
        state, {path: x._replace(param=starts[path]) for path, x in dense.items()}
    )
    moves = {path: jnp.asarray(x.param) - starts[path] for path, x in current.items()}
    return by_parameter.with_rows(state, by_path | current), moves


def _on_rows(
    tx: Optimizer,
    init: Callable[[PyTree], PyTree],
    state: CatchUpState,
    latest: Mark,
    sparse: Mapping[KeyPath, Parts],
) -> Optimizer:
    """Wrap ``tx`` so that the rows of ``sparse`` gradients first take their missed steps."""
    lagging = [path for path, g in sparse.items() if not g.caught_up and g.rows.size]
    clocks = by_parameter.clocks_by_path(state, lagging)
    new_marks = by_parameter.of_each(latest, state, list(sparse))

    def update(grads: PyTree, rows: PyTree, params: PyTree, **extra: PyTree) -> PyTree:
        own = state._replace(inner_state=rows[0], row_marks=rows[1])
        needed = params if state.latest.log_shrink is not None else None
        by_path = by_parameter.rows_by_path(own, dict(jax.tree.leaves_with_path(needed)))
        moves = {}
        for path in lagging:
            moves[path], by_path[path] = take_missed_steps(by_path[path], clocks[path])
        for path in sparse:
            mark = stamped(by_path[path].mark, new_marks[path], JUST_STEPPED)
            by_path[path] = by_path[path]._replace(mark=mark)
        own = by_parameter.with_rows(own, by_path)
        params = params if needed is None else _moved(params, moves)
        steps, inner_state = tx.update(grads, own.inner_state, params, **extra)
        return _moved(steps, moves), (inner_state, own.row_marks)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _moved(tree: PyTree, moves: Mapping[KeyPath, jax.Array | None]) -> PyTree:
    return jax.tree.map_with_path(lambda path, x: moved(x, moves.get(path)), tree)


def _as_final(update: PyTree) -> PyTree:
    return replace(update, role=Role.FINAL) if isinstance(update, Parts) else update


def _selected(mask: Mask, marks: PyTree, params: PyTree) -> list[bool]:
    """For each leaf of ``marks``, whether ``mask`` selects it, as ``optax.masked`` decides."""
    if mask is None:
        return []
    tree: TreeDef = jax.tree.structure(marks)
    keep = optax.GradientTransformation(lambda selected: selected, optax.identity().update)
    kept: PyTree = optax.masked(keep, mask).init(tree.unflatten(params_of(marks, params)))
    return [not isinstance(x, optax.MaskedNode) for x in tree.flatten_up_to(kept.inner_state)]
