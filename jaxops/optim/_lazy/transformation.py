"""Making a row-local optax transformation take sparse gradients, and 16-bit parameters."""

from typing import TypeAlias

import jax
import optax

from jaxops._jax.pytrees import PyTree, TreeDef
from jaxops.optim._catch_up.missed_steps import CatchUpState
from jaxops.optim._lazy.precision import (
    is_narrow,
    step_counts,
    step_to_neighbour,
    stored_like,
    widened,
    with_wide_state,
)
from jaxops.optim._lazy.touched_rows import update_touched_rows
from jaxops.optim._trees import params_of, states_within
from jaxops.sparse.roles import Role
from jaxops.sparse.selected_rows import is_sparse, with_role

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def lazy(tx: optax.GradientTransformation) -> Optimizer:
    """Run a row-local transformation on only the rows that a gradient touches.

    On dense leaves this is ``tx``, and its state is that of ``tx``. For a `SelectedRows` it merges
    duplicates, updates those rows of the state, and returns a `SelectedRows`. Other rows keep
    their state, and do not move. State without rows, such as a step count, advances every step.

    For 16-bit parameters, ``tx`` computes in float32, and has the state that float32 ones get.

    Args:
        tx: A transformation that computes each row from the same row of the gradient, state and
            parameter, and from values that no table enters. It may be a chain or a partition, and
            may contain the optimizers of this module.

    Returns:
        A transformation for gradients whose leaves may be `SelectedRows`.

    Raises:
        ValueError: From ``update``, if for a table ``tx`` mixes rows, draws noise, accumulates
            gradients over steps, or has a state that cannot be mapped to the rows.

    Example:
        >>> opt = jaxops.optim.lazy(optax.lion(0.5, weight_decay=0))
        >>> table = jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 3, [7.0]), opt.init(table), table)
        >>> optax.apply_updates(table, updates)
        Array([1. , 0.5, 1. ], dtype=float32)
    """
    return _lazy(tx, gives_steps=False)


def lazy_optimizer(tx: optax.GradientTransformation) -> Optimizer:
    """`lazy` for a ``tx`` whose updates are the steps that the parameters take.

    A dense update is added by code that rounds to the nearest value, so that of a 16-bit parameter
    is rounded stochastically beforehand.
    """
    return _lazy(tx, gives_steps=True)


def _lazy(tx: optax.GradientTransformation, gives_steps: bool) -> Optimizer:
    dense = optax.with_extra_args_support(tx)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        grads = jax.tree.leaves(updates, is_sparse)
        has_narrow = any(map(is_narrow, [*grads, *jax.tree.leaves(params)]))
        widen = widened if has_narrow else _as_it_is
        if any(map(is_sparse, grads)):
            _refuse_catching_up(state)
            steps, fresh = update_touched_rows(dense, updates, state, params, extra, widen)
        else:
            steps, fresh = dense.update(*widen((updates, state, params)), **extra)
        if not has_narrow:
            return steps, fresh
        steps = _narrowed_updates(steps, updates, state, params, gives_steps)
        return steps, jax.tree.map(stored_like, fresh, state)

    return optax.GradientTransformationExtraArgs(with_wide_state(tx.init), update)


def _as_it_is(tree: PyTree) -> PyTree:
    return tree


def _narrowed_updates(
    updates: PyTree, grads: PyTree, state: PyTree, params: PyTree, are_steps: bool
) -> PyTree:
    """Updates that were computed in float32, ready for parameters that have 16 bits."""

    def narrowed(update: PyTree, g: PyTree, param: PyTree) -> PyTree:
        if is_sparse(update):
            return with_role(update, Role.UPDATE) if is_narrow(g) or is_narrow(param) else update
        if are_steps and is_narrow(param):
            update = step_to_neighbour(update, param, *step_counts(state))
        return update.astype(g.dtype) if is_narrow(g) else update

    tree: TreeDef
    leaves, tree = jax.tree.flatten(grads, is_sparse)
    own_params = params_of(grads, params)
    return tree.unflatten(map(narrowed, tree.flatten_up_to(updates), leaves, own_params))


def _refuse_catching_up(state: PyTree) -> None:
    if states_within(state, CatchUpState):
        raise ValueError(
            "lazy: an optimizer with catch_up=True cannot go inside lazy, because the steps that a "
            "row misses would not pass through the rest. It takes sparse gradients as it is. Put "
            "any scaling into its learning_rate, and give optax.partition a tree of labels."
        )
