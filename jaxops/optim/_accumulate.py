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

# `(grads, gradient_step, params) -> (should_skip, skip_state)`, as in `optax.MultiSteps`.
ShouldSkip: TypeAlias = Callable[[PyTree, jax.Array, PyTree], tuple[jax.Array, PyTree]]


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        mini_step: How many micro-batches have come since the last step.
        rows: For each leaf with sparse gradients, the row numbers of the stored micro-batches.
        values: For each leaf, the values of those rows, or the running sum of its dense gradients.
        inner_state: The state of the inner transformation.
    """

    mini_step: jax.Array
    rows: PyTree
    values: PyTree
    inner_state: PyTree


class CountingAccumulateState(NamedTuple):
    """`AccumulateState`, with two more fields for a schedule or ``should_skip_update_fn``.

    Attributes:
        gradient_step: How many steps have been taken.
        skip_state: The second result of the last call of ``should_skip_update_fn``.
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
    """Accumulate gradients over micro-batches and then apply ``tx``, like ``optax.MultiSteps``.

    One call of ``update`` in ``every`` applies ``tx`` to the mean gradient. The other calls return
    updates that change nothing. The state's ``mini_step`` counts the micro-batches since the last
    step.

    For a sparse leaf, the state stores the rows and values of ``every`` micro-batches, so its size
    depends on the batch and not on the table. Once a leaf has had a dense gradient, the state keeps
    a dense sum for it.

    Args:
        tx: The transformation to apply, which must accept `SelectedRows`.
        every: How many micro-batches make a step, or a schedule that gives this from the number of
            steps so far.
        like: An example gradient, or its ``jax.eval_shape``. Without it, ``init`` cannot know the
            size of a sparse gradient, so the state changes shape at the first update, and a jitted
            step compiles twice. Pass it to carry the state through ``scan``, or to restore a
            checkpoint.
        use_grad_mean: Whether to average the gradients. Otherwise they are summed.
        should_skip_update_fn: As in ``optax.MultiSteps``, such as ``optax.skip_not_finite``. A
            micro-batch that it rejects is ignored. In place of a `SelectedRows` ``g``, it is given
            ``g.merge().value``.
        accumulator_dtype: The dtype of a dense leaf's running sum, by default float32 or wider.
            Sparse gradients are stored in their own dtype, and summed in float32 or wider.
        max_every: If ``every`` is a schedule, its largest value, which sets the size of the state.
            If the schedule exceeds it, the step comes after ``max_every`` micro-batches and its
            gradients are NaN.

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
    """Empty the slots of the ``dropped`` rows in every micro-batch that ``state`` has stored."""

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
        raise ValueError(
            "accumulate: a schedule for every needs max_every, the schedule's largest value"
        )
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
    # The `cond` returns the updates as plain arrays, because sealing would make each `Role` traced.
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
    """The array fields of an update. Rows are offset by the height, so zeros mean empty slots."""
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
