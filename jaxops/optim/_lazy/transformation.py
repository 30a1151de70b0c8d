"""Making a row-local optax transformation take sparse gradients, and 16-bit parameters."""

from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax
import optax
from jax.tree_util import keystr

from jaxops._base.row_program import Arrays
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.optim._lagging import CatchUpState
from jaxops.optim._lazy import step_counts
from jaxops.optim._lazy.precision import (
    combined_count,
    is_narrow,
    step_to_neighbour,
    stored_like,
    widened,
    with_wide_state,
)
from jaxops.optim._lazy.touched_rows import update_touched_rows
from jaxops.optim._trees import params_of, states_within
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import assemble, is_sparse

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def lazy(tx: optax.GradientTransformation, *, last: bool | None = None) -> Optimizer:
    """Run an optax transformation on only the rows that a gradient touches.

    ``tx`` must be *row-local*: it must treat each row of a table independently of the other rows,
    as Adam does and clipping by a norm does not.

    On dense leaves the result behaves as ``tx`` does, and it has the state of ``tx``. For a
    `SelectedRows` it sums duplicate rows, updates those rows of the state, and returns a
    `SelectedRows`. Other rows keep their state, and do not move. State that all rows share, such as
    a step count, advances at every step.

    For 16-bit parameters, ``tx`` computes in float32, and has the state that it would have for
    float32 parameters. Stochastic rounding needs a step count, so one is appended to the state
    unless the state already has the count of Adam or of a schedule.

    Args:
        tx: A transformation that computes each row from the same row of the gradient, the state and
            the parameter, and from values that depend on no table, such as a learning rate. It may
            be a chain or a partition, and may contain the optimizers of this module.
        last: Whether the updates of ``tx`` are added to the parameters as they are. Pass True for
            an optimizer, and False for an earlier stage of a chain, such as clipping. This is
            needed only for a 16-bit parameter with a dense gradient, whose update `lazy` must round
            stochastically.

    Returns:
        A transformation for gradients whose leaves may be `SelectedRows`.

    Raises:
        ValueError: From ``update``, if ``tx`` mixes the rows of a table, draws random noise for a
            table, accumulates its gradients over steps, or has a state that cannot be mapped to its
            rows. Also if a 16-bit parameter has a dense gradient, and ``last`` or the parameters
            are not given.

    Example:
        >>> opt = jaxops.optim.lazy(optax.lion(0.5, weight_decay=0))
        >>> table = jnp.ones(3)
        >>> updates, _ = opt.update(jaxops.SelectedRows([1], 3, [7.0]), opt.init(table), table)
        >>> optax.apply_updates(table, updates)
        Array([1. , 0.5, 1. ], dtype=float32)
    """
    # A jaxops optimizer inside `tx` only ever sees float32, so it needs no count for rounding.
    inner = optax.with_extra_args_support(tx)
    inner = inner._replace(init=lambda params: step_counts.without_counts(tx.init(params)))

    def needs_count(state: PyTree, params: PyTree) -> bool:
        return any(map(is_narrow, jax.tree.leaves(params))) and not step_counts.counts_steps(state)

    def init(params: PyTree) -> PyTree:
        state = with_wide_state(inner.init)(params)
        count = step_counts.first_count() if needs_count(state, params) else None
        return step_counts.with_count(state, count)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        counts = step_counts.step_counts(state)
        state, count = step_counts.split_count(state)
        if count is None and needs_count(state, params):  # The state was stored without a count.
            count = step_counts.first_count()
        steps, state = lazy_update(inner, updates, state, params, extra, counts=counts, last=last)
        count = None if count is None else optax.safe_increment(count)
        return sealed(steps), step_counts.with_count(state, count)

    return optax.GradientTransformationExtraArgs(init, update)


def lazy_update(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree = None,
    extra: dict[str, PyTree] | None = None,
    *,
    counts: Arrays = (),
    last: bool | None = False,
) -> tuple[PyTree, PyTree]:
    """One update of `lazy`, which returns each sparse update as `Parts`.

    ``counts`` are the step counts that seed stochastic rounding to 16 bits.
    """
    tree: TreeDef
    named, tree = jax.tree.flatten_with_path(grads, is_sparse)
    has_narrow = any(map(is_narrow, [*(g for _, g in named), *jax.tree.leaves(params)]))
    widen, dense = widened if has_narrow else _identity, optax.with_extra_args_support(tx)
    if any(is_sparse(g) for _, g in named):
        _refuse_catching_up(state)
        steps, fresh = update_touched_rows(dense, grads, state, params, extra or {}, widen, counts)
    else:
        steps, fresh = dense.update(*widen((grads, state, params)), **extra or {})
    if not has_narrow and (params is not None or not counts):
        return steps, fresh
    leaves = zip(named, tree.flatten_up_to(steps), params_of(grads, params))
    steps = tree.unflatten(
        _ready_to_add(*g, step, param, counts, last) for g, step, param in leaves
    )
    return steps, jax.tree.map(partial(stored_like, counts), fresh, state) if has_narrow else fresh


def sealed(updates: PyTree) -> PyTree:
    """Wrap each `Parts` in a tree, such as the updates of `lazy_update`, in a `SelectedRows`."""
    return jax.tree.map(lambda x: assemble(x) if isinstance(x, Parts) else x, updates)


def _identity(tree: PyTree) -> PyTree:
    return tree


def _ready_to_add(
    path: KeyPath, g: PyTree, update: PyTree, param: PyTree, counts: Arrays, last: bool | None
) -> PyTree:
    """Prepare an update that was computed in float32 for a parameter that may have 16 bits.

    ``optax.apply_updates`` rounds a dense sum to the nearest value, so a dense update is rounded
    stochastically here. A sparse update carries the step count, and is rounded when it is added.
    """
    if isinstance(update, Parts):
        return replace(update, step=combined_count(*counts))
    stands_for_param = g if param is None else param
    if last is not False and is_narrow(stands_for_param):
        what = (
            f"params{keystr(path)} has 16 bits and a dense gradient, and needs stochastic rounding"
        )
        if last is None:
            raise ValueError(
                f"lazy: {what}. Pass lazy(tx, last=True) if the updates of tx are added to the "
                "parameters as they are, like those of an optimizer. Pass last=False if an "
                "optimizer or stochastic_round follows tx."
            )
        if param is None:
            raise ValueError(f"update: {what}. That needs the parameters, got params=None")
        update = step_to_neighbour(update, param, *counts)
    return update.astype(g.dtype) if is_narrow(g) else update


def _refuse_catching_up(state: PyTree) -> None:
    if states_within(state, CatchUpState):
        raise ValueError(
            "lazy: an optimizer with catch_up=True cannot go inside lazy, because the steps that "
            "untouched rows take later would bypass the other transformations. It already accepts "
            "sparse gradients, so use it without lazy. Put any scaling into its learning_rate, "
            "and give optax.partition a tree of labels."
        )
