"""The optimizer whose rows lag, and take the steps that they missed when they are next touched."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import keystr
from jax.typing import DTypeLike

from jaxops._jax import scopes
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.optim._catch_up.forecasts import Forecast, Mask
from jaxops.optim._catch_up.missed_steps import (
    Revision,
    moved,
    revised_marks,
    rounding_counts,
    stamped,
    take_missed_steps,
)
from jaxops.optim._lagging import CatchUpState, Mark
from jaxops.optim._lazy.precision import with_wide_state
from jaxops.optim._lazy.transformation import Optimizer, lazy_update, sealed
from jaxops.optim._log_sums import LogSum
from jaxops.optim._trees import one_per_row, params_of, scalar_dtype
from jaxops.sparse.parts import Parts
from jaxops.sparse.roles import Role
from jaxops.sparse.selected_rows import assemble, changeable_parts, is_sparse


def caught_up(tx: Optimizer, forecast: Forecast) -> Optimizer:
    """``tx`` on the touched rows, each of which first takes the steps that it missed."""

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
                f"{type(state).__name__}. Convert a dense one with jaxops.optim.from_dense_state."
            )
        if forecast.decays and params is None:
            raise ValueError("adamw: update needs the parameters, got params=None")
        constants = forecast.constants(state.constants.log_momentum.dtype)
        decays = _selected(forecast.mask, state.row_marks.step, params)
        state = state._replace(constants=constants)
        latest, revision, is_needed = forecast.next_mark(
            state.inner_state, state.latest, constants, decays
        )

        def resume_and_step(grads: PyTree, rows: PyTree, params: PyTree, **extra: PyTree) -> PyTree:
            leaves: list[PyTree] = params_of(grads, params)
            moves, inner_state = take_missed_steps(CatchUpState(*rows, *state[2:]), leaves)
            tree: TreeDef = jax.tree.structure(grads)
            if forecast.decays:
                params = tree.unflatten(map(moved, leaves, moves))
            steps, inner_state = tx.update(grads, inner_state, params, **extra)
            steps = tree.unflatten(map(moved, jax.tree.leaves(steps), moves))
            return steps, (inner_state, stamped(rows[1], latest))

        updates = jax.tree.map_with_path(_from_exact_stages, updates, is_leaf=is_sparse)
        rows_tx = optax.GradientTransformationExtraArgs(init_rows, resume_and_step)  # type: ignore[arg-type]
        with jax.named_scope(scopes.LAGGING_UPDATE):
            updates, (inner_state, row_marks) = lazy_update(
                rows_tx, updates, state[:2], params, extra, counts=rounding_counts(state), last=True
            )
            state = _revised(
                CatchUpState(inner_state, row_marks, latest, constants), revision, is_needed
            )
        updates = jax.tree.map(
            lambda u: replace(u, role=Role.FINAL) if isinstance(u, Parts) else u, updates
        )
        return sealed(updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _from_exact_stages(path: KeyPath, g: PyTree) -> PyTree:
    """Refuse a gradient from which an earlier stage has left out rows that optax's would move."""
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


def _revised(state: CatchUpState, revision: Revision, is_needed: jax.Array) -> CatchUpState:
    """``state``, after a pass over the marks of all the rows if the last step was not as forecast.

    That is so of the first step, of a change from outside, and of what `forecasts` leaves out.
    """
    if not revision.surprises:
        return state
    marks = _revised_marks(state._replace(inner_state=None), revision, is_needed)
    return state._replace(row_marks=marks)


@jax.jit(inline=True)  # So that an eager update compiles the loops only once.
def _revised_marks(state: CatchUpState, revision: Revision, is_needed: jax.Array) -> Mark:
    def revise(marks: Mark) -> Mark:
        return revised_marks(state._replace(row_marks=marks), revision)

    def revise_tail(index: int, marks: Mark) -> Mark:
        tails = list(marks.tails)
        tails[index] = revise(marks).tails[index]
        return marks._replace(tails=tuple(tails))

    def revise_in_turns(marks: Mark) -> Mark:
        """The tails read the rest of a mark. To revise all in one pass, XLA would make copies."""
        has_turn = is_needed
        for index in range(len(marks.tails)):
            has_turn, marks = _cond_in_place(has_turn, partial(revise_tail, index), marks)
        return _cond_in_place(
            has_turn, lambda marks: revise(marks)._replace(tails=marks.tails), marks
        )[1]

    whole = revise if state.latest.log_shrink is None else revise_in_turns
    return _cond_in_place(is_needed, whole, state.row_marks)[1]


def _cond_in_place(
    is_needed: jax.Array, change: Callable[[Mark], Mark], marks: Mark
) -> tuple[jax.Array, Mark]:
    """A ``while_loop``, as XLA may copy the operands of a ``cond``. Its first result is True."""
    return lax.while_loop(
        lambda carry: ~carry[0],
        lambda carry: (jnp.ones_like(is_needed), change(carry[1])),
        (~is_needed, marks),
    )


def _selected(mask: Mask, marks: PyTree, params: PyTree) -> list[bool]:
    """For each leaf of ``marks``, whether ``mask`` selects its parameter. optax reads the mask."""
    if mask is None:
        return []
    tree: TreeDef = jax.tree.structure(marks)
    keep = optax.GradientTransformation(lambda selected: selected, optax.identity().update)
    kept: PyTree = optax.masked(keep, mask).init(tree.unflatten(params_of(marks, params)))
    return [not isinstance(x, optax.MaskedNode) for x in tree.flatten_up_to(kept.inner_state)]
