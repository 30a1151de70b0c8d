"""Averaging the gradients of micro-batches, without making them dense."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jaxops._frontend.arguments import as_int
from jaxops._jax.pytrees import KeyPath, PyTree, TreeDef
from jaxops.optim._lazy.transformation import sealed
from jaxops.optim._stores import Store
from jaxops.optim._trees import is_placeholder
from jaxops.sparse.parts import Parts
from jaxops.sparse.selected_rows import (
    SelectedRows,
    assemble,
    changeable_parts,
    is_sparse,
    parts_of,
)

# From the gradients, the number of steps so far and the parameters, to whether to skip, and a tree.
ShouldSkip: TypeAlias = Callable[[PyTree, jax.Array, PyTree], tuple[jax.Array, PyTree]]


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        mini_step: How many micro-batches have come since the last step.
        rows: For each leaf, the ``rows`` of its `Store`.
        values: For each leaf, the ``values`` of its `Store`.
        inner_state: The state of the inner transformation.
    """

    mini_step: jax.Array
    rows: PyTree
    values: PyTree
    inner_state: PyTree


class CountingAccumulateState(NamedTuple):
    """`AccumulateState`, with what a schedule or ``should_skip_update_fn`` needs.

    Attributes:
        gradient_step: How many steps have been taken.
        skip_state: What ``should_skip_update_fn`` last returned besides its verdict.
    """

    mini_step: jax.Array
    rows: PyTree
    values: PyTree
    inner_state: PyTree
    gradient_step: jax.Array
    skip_state: PyTree


ACCUMULATE_STATES = (AccumulateState, CountingAccumulateState)


def accumulate(
    tx: optax.GradientTransformation,
    every: int | Callable[[jax.Array], ArrayLike],
    *,
    like: PyTree = None,
    use_grad_mean: bool = True,
    should_skip_update_fn: ShouldSkip | None = None,
    accumulator_dtype: DTypeLike | None = None,
    max_every: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Apply ``tx`` to the mean of every ``every`` gradients, like ``optax.MultiSteps``.

    The updates in between change nothing. A sparse leaf keeps the slots of ``every``
    micro-batches, so storage follows the batch and not the table. The state's ``mini_step`` counts
    the micro-batches since the last step. A leaf that has had a dense gradient keeps a dense sum.

    Args:
        tx: The transformation to apply, which must understand `SelectedRows`.
        every: How many micro-batches make a step, or a schedule that gives this from the number of
            steps so far.
        like: A gradient, or its ``jax.eval_shape``. Without it ``init`` cannot know the number of
            slots, so the state takes its shape at the first update, and a jitted step compiles
            twice. Give it to carry the state through ``scan``, or to restore a checkpoint.
        use_grad_mean: Whether to average the gradients. Otherwise they are summed.
        should_skip_update_fn: As in ``optax.MultiSteps``, such as ``optax.skip_not_finite``. A
            micro-batch that it rejects is ignored. In place of a `SelectedRows` it gets the values
            of the merged rows.
        accumulator_dtype: The dtype of a dense leaf's running sum, by default float32 or wider.
            Slots are stored as they come, and summed in float32 or wider.
        max_every: The most that a schedule gives, which sets the size of the storage. If it gives
            more, the step comes after ``max_every`` micro-batches and its gradients are NaN.

    Returns:
        A transformation whose updates have the structure of those of ``tx``.

    Raises:
        ValueError: If ``every`` is below 1, or is a schedule without ``max_every``.

    Example:
        >>> opt = jaxops.optim.accumulate(jaxops.optim.sgd(1.0), every=2)
        >>> state = opt.init(jnp.zeros(4))
        >>> for rows in ([0, 2], [2, 3]):
        ...     updates, state = opt.update(jaxops.SelectedRows(rows, 4, [-1.0, -1.0]), state)
        >>> updates.to_dense()
        Array([0.5, 0. , 1. , 0.5], dtype=float32)
    """
    capacity = _capacity(every, max_every)
    inner = optax.with_extra_args_support(tx)
    counts_steps = callable(every) or should_skip_update_fn is not None

    def should_skip(grads: PyTree, steps: jax.Array, params: PyTree) -> tuple[jax.Array, PyTree]:
        if should_skip_update_fn is None:
            return jnp.asarray(False), ()
        values = jax.tree.map(
            lambda g: g.merge().value if is_sparse(g) else g, grads, is_leaf=is_sparse
        )
        return should_skip_update_fn(values, steps, params)

    def init(params: PyTree) -> AccumulateState | CountingAccumulateState:
        tree: TreeDef
        # `optax.tree.map_params` must not take the stores for copies of the parameters.
        is_probe = is_placeholder(params)
        leaves, tree = jax.tree.flatten(0.0 if is_probe else params)
        stores = [Store.unused() for _ in leaves]
        if like is not None and not is_probe:
            stores = [
                store.with_room_for(
                    g._unchecked_parts() if is_sparse(g) else g,
                    0,
                    capacity,
                    accumulator_dtype,
                    param,
                )
                for store, g, param in zip(stores, tree.flatten_up_to(like), leaves)
            ]
        state = AccumulateState(_zero(), *_as_trees(stores, tree), inner.init(params))
        if not counts_steps:
            return state
        skip_state = jax.eval_shape(should_skip, params, _zero(), params)[1]
        return CountingAccumulateState(*state, _zero(), optax.tree.zeros_like(skip_state))

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        tree: TreeDef
        leaves, tree = jax.tree.flatten(updates, is_sparse)
        leaves = [changeable_parts("accumulate", g) if is_sparse(g) else g for g in leaves]
        count, skip, skip_state = capacity, None, ()
        if callable(every):
            count = jnp.asarray(every(state.gradient_step), jnp.int32)  # type: ignore[assignment]
        if should_skip_update_fn is not None:
            skip, skip_state = should_skip(updates, state.gradient_step, params)
        old = map(Store, tree.flatten_up_to(state.rows), tree.flatten_up_to(state.values))
        stores = [
            store.with_room_for(g, state.mini_step, capacity, accumulator_dtype, g).add(
                g, state.mini_step, skip
            )
            for store, g in zip(old, leaves)
        ]

        def step(inner_state: PyTree) -> tuple[PyTree, PyTree]:
            divisor: ArrayLike = count if use_grad_mean else 1
            if callable(every):
                divisor = jnp.where(count > capacity, jnp.nan, jnp.float32(divisor))
            totals = (store.total(g, count, divisor) for store, g in zip(stores, leaves))
            steps, fresh = inner.update(
                sealed(tree.unflatten(totals)), inner_state, params, **extra
            )
            return steps, jax.tree.map(lambda new, old: new.astype(old.dtype), fresh, inner_state)

        seen = state.mini_step + 1
        due = seen >= jnp.minimum(count, capacity)
        if skip is not None:
            seen, due = jnp.where(skip, state.mini_step, seen), due & ~skip
        steps, inner_state = _step_if(due, step, state.inner_state)
        fresh = AccumulateState(jnp.where(due, 0, seen), *_as_trees(stores, tree), inner_state)
        if not counts_steps:
            return steps, fresh
        taken = jnp.where(due, optax.safe_increment(state.gradient_step), state.gradient_step)
        return steps, CountingAccumulateState(*fresh, taken, skip_state)

    return optax.GradientTransformationExtraArgs(init, update)


def without_rows(state: PyTree, dropped: Mapping[KeyPath, Parts]) -> PyTree:
    """``state``, in which no stored micro-batch has a slot for the rows that ``dropped`` has."""

    def emptied(path: KeyPath, rows: jax.Array, values: jax.Array) -> jax.Array:
        return Store(rows, values).without(dropped[path]).rows if path in dropped else rows

    def visit(node: PyTree) -> PyTree:
        if not isinstance(node, ACCUMULATE_STATES):
            return node
        rows = jax.tree.map_with_path(emptied, node.rows, node.values)
        return node._replace(rows=rows, inner_state=without_rows(node.inner_state, dropped))

    return jax.tree.map(visit, state, is_leaf=lambda node: isinstance(node, ACCUMULATE_STATES))


def _capacity(every: object, max_every: int | None) -> int:
    """How many micro-batches a store must hold."""
    if callable(every) and max_every is None:
        raise ValueError("accumulate: a schedule for every needs max_every, the most that it gives")
    name, given = ("max_every", max_every) if callable(every) else ("every", every)
    if (capacity := as_int("accumulate", name, given)) < 1:
        raise ValueError(f"accumulate: {name} must be at least 1, got {capacity}")
    return capacity


def _zero() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def _as_trees(stores: list[Store], tree: TreeDef) -> tuple[PyTree, PyTree]:
    return tree.unflatten(x.rows for x in stores), tree.unflatten(x.values for x in stores)


def _step_if(
    due: jax.Array, step: Callable[[PyTree], tuple[PyTree, PyTree]], state: PyTree
) -> tuple[PyTree, PyTree]:
    """``step(state)`` if it is due, else updates that change nothing and ``state`` as it is."""
    if not isinstance(due, jax.core.Tracer) and due:
        return step(state)
    # The updates leave the `cond` as plain arrays, so that each role can stay static.
    layouts: list[tuple[TreeDef, list[PyTree]]] = []

    def step_to_arrays() -> tuple[list[PyTree], PyTree]:
        updates, fresh = step(state)
        leaves, tree = jax.tree.flatten(updates, is_sparse)
        leaves = [parts_of("accumulate", u) if is_sparse(u) else u for u in leaves]
        layouts.append((tree, leaves))
        return [_arrays_of(u) if isinstance(u, Parts) else u for u in leaves], fresh

    jaxpr, shapes = jax.make_jaxpr(step_to_arrays, return_shape=True)()
    tree, count = jax.tree.structure(shapes), len(jax.tree.leaves(shapes[0]))

    def take_step() -> tuple[PyTree, PyTree]:
        return jax.tree.unflatten(tree, jaxpr_as_fun(jaxpr)())

    def wait() -> tuple[PyTree, PyTree]:
        zeros = map(ad.zeros_like_aval, jaxpr.out_avals[:count])
        return jax.tree.unflatten(jax.tree.structure(shapes[0]), zeros), state

    is_traced = isinstance(due, jax.core.Tracer)
    arrays, fresh = lax.cond(due, take_step, wait) if is_traced else wait()
    updates_tree, traced = layouts[0]
    updates = (_rebuilt(u, x) if isinstance(u, Parts) else x for u, x in zip(traced, arrays))
    return updates_tree.unflatten(updates), fresh


def _arrays_of(update: Parts) -> dict[str, jax.Array]:
    """The traced fields. The rows are counted from the height, so that zeros are empty slots."""
    fields = {
        "rows": update.rows - update.height,
        "value": update.value,
        "role": update.role,
        "step": update.step,
    }
    return {name: x for name, x in fields.items() if isinstance(x, jax.Array)}


def _rebuilt(like: Parts, arrays: dict[str, PyTree]) -> SelectedRows:
    plain = like.with_slots(like.rows, like.value, merged=like.merged)
    return assemble(replace(plain, **arrays | {"rows": arrays["rows"] + like.height}))
