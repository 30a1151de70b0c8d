"""The optimizer whose rows lag, and take the steps that they missed when they are next touched."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike

from jaxops._base.pytrees import PyTree, TreeDef
from jaxops.optim._catch_up.forecasts import Forecast, Mask
from jaxops.optim._catch_up.missed_steps import (
    CatchUpState,
    Mark,
    moved,
    stamped,
    take_missed_steps,
    with_revised_tails,
)
from jaxops.optim._lazy import Optimizer, lazy
from jaxops.optim._log_sums import LogSum
from jaxops.optim._trees import one_per_row, params_of, scalar_dtype
from jaxops.selected_rows import as_final, is_sparse

# A tail that is within so many roundings of its forecast has not been changed from outside.
_ROUNDINGS = 16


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
        inner_state, row_marks = init_rows(params)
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
        latest, tails = forecast.next_mark(state.inner_state, state.latest, constants, decays)
        state = _revised(state._replace(constants=constants), tails)

        def resume_and_step(grads: PyTree, rows: PyTree, params: PyTree, **extra: PyTree) -> PyTree:
            leaves: list[PyTree] = params_of(grads, params)
            moves, inner_state = take_missed_steps(CatchUpState(*rows, *state[2:]), leaves)
            tree: TreeDef = jax.tree.structure(grads)
            if forecast.decays:
                params = tree.unflatten(map(moved, leaves, moves))
            steps, inner_state = tx.update(grads, inner_state, params, **extra)
            steps = tree.unflatten(map(moved, jax.tree.leaves(steps), moves))
            return steps, (inner_state, stamped(rows[1], latest))

        on_rows: PyTree = lazy(optax.GradientTransformationExtraArgs(init_rows, resume_and_step))  # type: ignore[arg-type]
        updates, (inner_state, row_marks) = on_rows.update(updates, state[:2], params, **extra)
        updates = jax.tree.map(
            lambda u: as_final(u) if is_sparse(u) else u, updates, is_leaf=is_sparse
        )
        return updates, CatchUpState(inner_state, row_marks, latest, constants)

    return optax.GradientTransformationExtraArgs(init, update)


def _revised(state: CatchUpState, tails: tuple[jax.Array, ...]) -> CatchUpState:
    """``state``, made to agree with the latest ``tails``.

    They differ from those it holds at the first step, and when a rate or a count was changed from
    outside. Only then is there a pass over the marks of all the rows.
    """
    if not tails:
        return state
    old, new = jnp.stack(state.latest.tails), jnp.stack(tails)
    agrees = (abs(new - old) <= _ROUNDINGS * jnp.finfo(old.dtype).eps * abs(old)).all()

    def with_tails(own: PyTree, latest: PyTree) -> CatchUpState:
        return state._replace(
            row_marks=state.row_marks._replace(tails=own),
            latest=state.latest._replace(tails=latest),
        )

    def revise(carry: PyTree) -> PyTree:
        return jnp.ones_like(agrees), with_revised_tails(with_tails(*carry[1:]), tails).tails, tails

    # A loop that runs at most once. In a `cond`, XLA may copy the marks that it passes through.
    carry = agrees, state.row_marks.tails, state.latest.tails
    return with_tails(*lax.while_loop(lambda carry: ~carry[0], revise, carry)[1:])


def _selected(mask: Mask, marks: PyTree, params: PyTree) -> list[bool]:
    """For each leaf of ``marks``, whether ``mask`` selects its parameter. optax reads the mask."""
    if mask is None:
        return []
    tree: TreeDef = jax.tree.structure(marks)
    keep = optax.GradientTransformation(lambda selected: selected, optax.identity().update)
    kept: PyTree = optax.masked(keep, mask).init(tree.unflatten(params_of(marks, params)))
    return [not isinstance(x, optax.MaskedNode) for x in tree.flatten_up_to(kept.inner_state)]
