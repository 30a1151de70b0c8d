"""Averaging the gradients of micro-batches, without making them dense."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from jaxops._base import sharding
from jaxops._base.dtypes import accumulator, from_bits, to_bits
from jaxops._frontend.arguments import as_int
from jaxops.selected_rows import assemble, checked, is_sparse


class AccumulateState(NamedTuple):
    """The micro-batches since the last step, and the state of the inner transformation.

    For a sparse leaf, ``rows`` is ``(every, slots)`` and ``values`` is ``(every, slots, ...)``.
    For a dense leaf, ``rows`` is one zero and ``values`` is the running sum. Both are scalars until
    the shape of the gradient is known. None is ever empty, which Orbax could not save.
    """

    mini_step: jax.Array
    rows: Any
    values: Any
    inner_state: Any


def accumulate(
    tx: optax.GradientTransformation, every: int, *, like: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Apply ``tx`` to the mean of every ``every`` gradients, like ``optax.MultiSteps``.

    The updates in between change nothing. A sparse leaf keeps the slots of ``every``
    micro-batches, so storage follows the batch and not the table.

    Args:
        tx: The transformation to apply, which must understand `SelectedRows`.
        every: How many micro-batches make a step.
        like: A gradient, or its ``jax.eval_shape``. Without it ``init`` cannot know the number of
            slots, so the state takes its shape at the first update, and a jitted step compiles
            twice. Give it to carry the state through ``scan``, or to restore a checkpoint.

    Example:
        >>> opt = jaxops.optim.accumulate(jaxops.optim.sgd(1.0), every=2)
        >>> state = opt.init(jnp.zeros(4))
        >>> for rows in ([0, 2], [2, 3]):
        ...     updates, state = opt.update(jaxops.SelectedRows(rows, 4, [-1.0, -1.0]), state)
        >>> updates.to_dense()
        Array([0.5, 0. , 1. , 0.5], dtype=float32)
    """
    every = as_int("accumulate", "every", every)
    if every < 1:
        raise ValueError(f"accumulate: every must be at least 1, got {every}")
    tx = optax.with_extra_args_support(tx)

    def init(params: Any) -> AccumulateState:
        tree: Any
        leaves, tree = jax.tree.flatten(params)
        stores = [(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)) for _ in leaves]
        if like is not None:
            grads = tree.flatten_up_to(like)
            stores = [_fit(*store, g, p, every) for store, g, p in zip(stores, grads, leaves)]
        rows, values = (tree.unflatten(store[i] for store in stores) for i in range(2))
        return AccumulateState(jnp.zeros((), jnp.int32), rows, values, tx.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        tree: Any
        leaves, tree = jax.tree.flatten(updates, is_sparse)
        leaves = [checked("accumulate", g) if is_sparse(g) else g for g in leaves]
        stores = [
            _record(*_fit(rows, values, g, g, every), g, state.mini_step)
            for rows, values, g in zip(
                tree.flatten_up_to(state.rows), tree.flatten_up_to(state.values), leaves
            )
        ]

        def step(inner: Any) -> tuple[Any, Any]:
            means = tree.unflatten(_mean(*store, g, every) for store, g in zip(stores, leaves))
            steps, fresh = tx.update(means, inner, params, **extra)
            return steps, jax.tree.map(lambda new, old: new.astype(old.dtype), fresh, inner)

        due = state.mini_step == every - 1
        steps, inner = _step_if(due, step, state.inner_state)
        rows, values = (tree.unflatten(store[i] for store in stores) for i in range(2))
        return steps, AccumulateState(jnp.where(due, 0, state.mini_step + 1), rows, values, inner)

    return optax.GradientTransformationExtraArgs(init, update)


def _fit(rows: Any, values: Any, g: Any, dense: Any, every: int) -> tuple[jax.Array, jax.Array]:
    """A store with room for ``g``. It grows if a micro-batch is larger than any before."""
    unused = rows.ndim == 0
    if not unused and is_sparse(g) != (rows.ndim == 2):
        raise ValueError(
            "accumulate: a leaf's gradient must be sparse in every micro-batch or dense in every "
            "one, got both. Fix the choice with the sparse argument of jaxops.grad."
        )
    if not is_sparse(g):
        if unused:
            return jnp.zeros(1, jnp.int32), jnp.zeros_like(dense, accumulator(jnp.result_type(g)))
        return rows, values
    if unused:
        rows = jnp.zeros((every, 0), jnp.int32)
        values = jnp.zeros((every, 0, *g.shape[1:]), g.dtype)
    return _pad_slots(rows, values, max(g.rows.shape[0], rows.shape[1], 1), g.height)


def _pad_slots(rows: Any, values: Any, slots: int, height: int) -> tuple[jax.Array, jax.Array]:
    if rows.shape[1] == slots:
        return rows, values
    widths = [(0, 0), (0, slots - rows.shape[1]), *[(0, 0)] * (values.ndim - 2)]
    return jnp.pad(rows, widths[:2], constant_values=height), jnp.pad(values, widths)


def _record(rows: Any, values: Any, g: Any, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    if not is_sparse(g):
        return rows, jnp.where(index == 0, 0, values) + jnp.asarray(g, values.dtype)
    batch = sharding.unsplit(g.rows)[None], sharding.unsplit(g.value)[None]
    new_rows, new_values = _pad_slots(*batch, rows.shape[1], g.height)
    rows, values = sharding.place_like(rows, new_rows), sharding.place_like(values, new_values)
    bits = lax.dynamic_update_slice_in_dim(to_bits(values), to_bits(new_values), index, 0)
    return lax.dynamic_update_slice_in_dim(rows, new_rows, index, 0), from_bits(bits, values.dtype)


def _mean(rows: jax.Array, values: jax.Array, g: Any, every: int) -> Any:
    if not is_sparse(g):
        return (values / every).astype(jnp.result_type(g))
    wide = values.reshape(rows.size, *g.shape[1:]).astype(accumulator(g.dtype))
    total = assemble(rows.reshape(rows.size), g.height, wide).merge()
    return assemble(total.rows, g.height, (total.value / every).astype(g.dtype), merged=True)


def _step_if(due: jax.Array, step: Any, inner: Any) -> tuple[Any, Any]:
    """``step(inner)`` if it is due, else updates that change nothing and ``inner`` as it is."""
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(inner)
    tree, count = jax.tree.structure(shapes), len(jax.tree.leaves(shapes[0]))

    def take_step(inner: Any) -> Any:
        return jax.tree.unflatten(tree, jaxpr_as_fun(jaxpr)(*jax.tree.leaves(inner)))

    def nothing(u: Any) -> Any:
        return assemble(u.rows + u.height, u.height, u.value) if is_sparse(u) else u

    def wait(inner: Any) -> Any:
        zeros = map(ad.zeros_like_aval, jaxpr.out_avals[:count])
        updates = jax.tree.unflatten(jax.tree.structure(shapes[0]), zeros)
        return jax.tree.map(nothing, updates, is_leaf=is_sparse), inner

    if not isinstance(due, jax.core.Tracer):
        return take_step(inner) if due else wait(inner)
    return lax.cond(due, take_step, wait, inner)
