"""A moving average of the parameters, in which a row is brought up to date when it next moves."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import per_row
from jaxops._jax.pytrees import KeyPath, PyTree, SameTree, TreeDef
from jaxops.optim._lazy.transformation import Optimizer, lazy_update, sealed
from jaxops.optim._log_sums import LogSum
from jaxops.optim._trees import (
    one_per_row,
    params_of,
    refuse_untyped,
    replace_leaves,
    scalar_dtype,
    states_within,
    tracked_params,
)
from jaxops.sparse.roles import Role
from jaxops.sparse.selected_rows import is_sparse, parts_of


class ParamEmaState(NamedTuple):
    """The state of `param_ema`.

    Attributes:
        count: The number of steps.
        log_decay: The logarithm of the product of the decays of all those steps.
        average: The average of each row, as of the last step that touched it.
        row_log_decay: For each row, ``log_decay`` as of that step. Its ``high`` and its ``low`` are
            each a tree of vectors.
        last_seen: The value of each row after that step. None if the state was stored without it.
    """

    count: jax.Array  # type: ignore[assignment]
    log_decay: LogSum
    average: PyTree
    row_log_decay: LogSum
    last_seen: PyTree = None


def param_ema(decay: optax.ScalarOrSchedule) -> Optimizer:
    """Keep an exponential moving average of the parameters, updating only the touched rows.

    Put this last in a chain, and read the average with `averaged`. The average starts at the
    parameters, and after each step is ``decay * average + (1 - decay) * params``, as from
    ``optax.incremental_update`` with a step size of ``1 - decay``.

    The average assumes that a row is constant between the updates that touch it. So a row must
    change only through the updates, or just before an ``update`` that touches it, and this
    transformation cannot follow an optimizer with ``catch_up=True``. For a 16-bit parameter, the
    value that is averaged is ``parameter + update`` before rounding.

    Args:
        decay: A number from 0 to 1, or a schedule of the number of steps.

    Returns:
        A transformation that returns the updates unchanged. Its state is two copies of the
        parameters, in float32 or wider, and two numbers for each row.

    Raises:
        ValueError: If ``decay`` is out of range. From ``update``, if it is not given the
            parameters.
        TypeError: From ``update``, after an optimizer with ``catch_up=True``.

    Example:
        >>> opt = optax.chain(jaxops.optim.sgd(1.0), jaxops.optim.param_ema(0.5))
        >>> table = jnp.zeros(2)
        >>> state = opt.init(table)
        >>> for row in (0, 1):
        ...     updates, state = opt.update(jaxops.SelectedRows([row], 2, [-1.0]), state, table)
        ...     table = optax.apply_updates(table, updates)
        >>> print(jaxops.optim.averaged(table, state).round(2))
        [0.75 0.5 ]
    """
    if isinstance(decay, int | float) and not 0 <= decay <= 1:
        raise ValueError(f"param_ema: decay must be from 0 to 1, got {decay}")

    def init(params: PyTree) -> ParamEmaState:
        def vectors() -> PyTree:
            return jax.tree.map(lambda p: one_per_row(p, 0, dtype), params)

        dtype = scalar_dtype(params)
        log_decay = LogSum(jnp.zeros((), dtype), jnp.zeros((), dtype))
        average, last_seen = (jax.tree.map(_wide_copy, params) for _ in range(2))
        marks = LogSum(vectors(), vectors())
        return ParamEmaState(jnp.zeros((), jnp.int32), log_decay, average, marks, last_seen)

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        given = decay(state.count) if callable(decay) else decay
        step_size = jnp.asarray(1 - given, state.log_decay.high.dtype)
        log_decay = state.log_decay.plus(jnp.log1p(-step_size))

        def add(u: jax.Array, p: jax.Array, like: jax.Array) -> jax.Array:
            return p.astype(like.dtype) + u.astype(like.dtype)

        def include(
            new: jax.Array, old: jax.Array, average: jax.Array, *mark: jax.Array
        ) -> jax.Array:
            average = _up_to_date(average, old, state.log_decay.since(LogSum(*mark)))
            return average + step_size.astype(average.dtype) * (new - average)

        def stamp(vectors: PyTree, value: jax.Array) -> PyTree:
            return jax.tree.map(lambda vector: jnp.full_like(vector, value), vectors)

        tree: TreeDef = jax.tree.structure(updates)
        own = tree.unflatten(params_of(updates, params))
        seen = jax.tree.map(add, updates, own, state.average)
        average = jax.tree.map(include, seen, state.last_seen, state.average, *state.row_log_decay)
        marks = LogSum(*map(stamp, state.row_log_decay, log_decay))
        count = optax.safe_increment(state.count)
        return updates, ParamEmaState(count, log_decay, average, marks, seen)

    def update_rows(
        updates: PyTree, state: PyTree, params: PyTree = None, **_: PyTree
    ) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError("param_ema: update needs the parameters, got params=None")
        leaves = jax.tree.leaves_with_path(updates, is_sparse)
        sparse = {path: parts_of("param_ema", u) for path, u in leaves if is_sparse(u)}
        refuse_averages(state, [path for path, u in sparse.items() if u.role is Role.FINAL])
        tx, state = optax.GradientTransformation(init, update), with_last_seen(params, state)
        updates, state = lazy_update(tx, updates, state, params, counts=(state.count,))
        return sealed(updates), state

    return optax.GradientTransformationExtraArgs(init, update_rows)


def averaged(params: SameTree, state: PyTree) -> SameTree:
    """Compute the moving average that `param_ema` keeps. This reads every row of every parameter.

    Args:
        params: The parameters, with the last updates applied.
        state: The optimizer's state, which may hold the state of `param_ema` at any depth. For an
            ``nnx.Optimizer``, pass its ``opt_state``.

    Returns:
        A tree like ``params``, in their dtypes. A leaf that has no average is left as it is.

    Raises:
        ValueError: If ``state`` has no average, has two averages of one leaf, or does not match
            ``params``.

    Example:
        >>> state = jaxops.optim.param_ema(0.9).init(jnp.ones(2))
        >>> jaxops.optim.averaged(jnp.ones(2), state)
        Array([1., 1.], dtype=float32)
    """
    for_nnx = "For an nnx.Optimizer, pass optimizer.opt_state."
    refuse_untyped("averaged", state, ParamEmaState, "row_log_decay", for_nnx)
    states = states_within(state, ParamEmaState)
    if not states:
        raise ValueError("averaged: the state has no average. End the chain with param_ema.")
    averages = {}
    for own in states:
        leaves = map(jax.tree.leaves, (own.average, *own.row_log_decay))
        log_decay = LogSum(*jax.tree.leaves(own.log_decay))  # NNX keeps each in a variable.
        tracked = tracked_params("averaged", own.row_log_decay.high, params)
        for (path, p), average, *mark in zip(tracked.items(), *leaves):
            if path in averages:
                raise ValueError(
                    f"averaged: the state has two averages of params{keystr(path)}. Pass the part "
                    "of it that holds the one you want, such as state[-1]."
                )
            missed = log_decay.since(LogSum(*mark))
            averages[path] = _up_to_date(average, p, missed).astype(p.dtype)
    return replace_leaves(params, averages)


def with_last_seen(params: PyTree, state: SameTree) -> SameTree:
    """Fill in ``last_seen`` from ``params``, in each `ParamEmaState` that was stored without it."""

    def complete(node: PyTree) -> PyTree:
        if not isinstance(node, ParamEmaState) or node.last_seen is not None:
            return node
        tree: TreeDef = jax.tree.structure(node.average)
        tracked = tracked_params("upgrade_state", node.row_log_decay.high, params)
        return node._replace(last_seen=tree.unflatten(map(_wide_copy, tracked.values())))

    return jax.tree.map(complete, state, is_leaf=lambda node: isinstance(node, ParamEmaState))


def refuse_averages(state: PyTree, lagging: Collection[KeyPath]) -> None:
    """Raise if ``state`` averages a parameter in ``lagging``, whose optimizer has ``catch_up``."""
    for own in states_within(state, ParamEmaState):
        for path, _ in jax.tree.leaves_with_path(own.average):
            if path in lagging:
                raise TypeError(
                    f"param_ema cannot average params{keystr(path)}, whose optimizer has "
                    "catch_up=True: a row then also moves in the steps that do not touch it, and "
                    "the average would miss those values. Use one of the two: param_ema or "
                    "catch_up=True."
                )


def _up_to_date(average: jax.Array, param: jax.Array, log_decay: jax.Array) -> jax.Array:
    """Advance ``average`` over the steps that it missed, during which ``param`` was constant."""
    share = per_row(-jnp.expm1(log_decay).astype(average.dtype), average.ndim)
    return average + share * (param.astype(average.dtype) - average)


def _wide_copy(param: jax.Array) -> jax.Array:
    return jnp.array(param, accumulator_dtype(jnp.result_type(param)), copy=True)
