"""The public functions that bring lagging rows up to date, and convert states to and from optax."""

import itertools
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr

from jaxops._base import stacks
from jaxops._base.dtypes import saturate_to_int32
from jaxops._base.row_program import Arrays
from jaxops._base.rows import per_row
from jaxops._base.stacks import StackRows
from jaxops._base.summation import Summands, Sums, Terms, most_distinct_rows
from jaxops._frontend.arguments import as_ids
from jaxops._jax import scopes, sharding
from jaxops._jax.pytrees import KeyPath, PyTree, SameTree, TreeDef
from jaxops.optim._catch_up import by_parameter, passes
from jaxops.optim._catch_up.missed_steps import Clock, Rows, resumed
from jaxops.optim._lagging import CatchUpState, lagging_paths
from jaxops.optim._lazy.step_counts import with_counts_like, without_counts
from jaxops.optim._param_ema import refuse_averages
from jaxops.optim._row_functions import Arguments, on_some_rows
from jaxops.optim._trees import (
    entries_by_path,
    for_each_row,
    refuse_untyped,
    replace_leaves,
    states_within,
    tracked_params,
)
from jaxops.primitives.embedding import goes_to_owners
from jaxops.primitives.find_runs import plan_sums
from jaxops.sparse.sums import planned


def catch_up(params: SameTree, state: PyTree, rows: PyTree = None) -> tuple[SameTree, PyTree]:
    """Bring rows up to date, by applying the steps that they missed under ``catch_up=True``.

    Afterwards those rows hold the values that the dense optimizer would have given them. Call this
    on the rows that the loss is about to read, which `make_step` does for you, and on every row
    before evaluating or exporting. Under ``jit``, with ``params`` and ``state`` donated, it works
    in place.

    Keep both results. Combining the new parameters with the old state, or the reverse, silently
    applies the missed steps twice or not at all.

    Args:
        params: The parameters.
        state: The state of one or more optimizers with ``catch_up=True``, at any depth of chains,
            wrappers and containers. Parameters that other optimizers train are returned unchanged.
        rows: The rows to bring up to date: a tree like ``params`` of integer arrays of any shape,
            such as `rows_read` returns. Rows may repeat. A negative row is ignored, and so is a row
            of a JAX array that is past the end. None, for the whole tree or for a part of it, means
            every row.

    Returns:
        The parameters and the state.

    Raises:
        TypeError: If some ``rows`` are not integers, or ``state`` is that of an ``nnx.Optimizer``.
        ValueError: If ``state`` holds no state of an optimizer with ``catch_up=True``, as when a
            checkpoint was restored without a target, or if ``state`` or ``rows`` does not match
            ``params``.
        IndexError: If a row in a list or a NumPy array is past the end.

    Example:
        >>> opt, table = jaxops.optim.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(2)
        >>> state = opt.init(table)
        >>> for row in (0, 1, 1):
        ...     updates, state = opt.update(jaxops.SelectedRows([row], 2, [-1.0]), state)
        ...     table = optax.apply_updates(table, updates)
        >>> print(table.round(2), jaxops.optim.catch_up(table, state)[0].round(2))
        [1.  2.5] [1.75 2.5 ]
    """
    _check_state("catch_up", state)
    refuse_averages(state, lagging_paths(state))
    wanted = entries_by_path("catch_up", "rows", rows, params)
    tree: TreeDef
    nodes, tree = jax.tree.flatten(state, _is_catch_up_state)
    for i, node in enumerate(nodes):
        if _is_catch_up_state(node):
            tracked = tracked_params("catch_up", node.row_marks.step, params)
            with jax.named_scope(scopes.CATCH_UP):
                current, nodes[i] = _catch_up(tracked, node, wanted)
            params = replace_leaves(params, current)
    return params, tree.unflatten(nodes)


def to_dense_state(params: SameTree, state: PyTree) -> tuple[SameTree, PyTree]:
    """Catch up every row, and convert the state to that of the same optimizer in optax.

    Args:
        params: The parameters.
        state: The optimizer's state, as for `catch_up`.

    Returns:
        The parameters, and a state with which to continue training, either with optax's optimizer
        of the same name or with ``catch_up=False``.

    Raises:
        TypeError: As for `catch_up`.
        ValueError: As for `catch_up`.

    Example:
        >>> state = jaxops.optim.adam(0.1, catch_up=True).init(jnp.ones(2))
        >>> table, dense_state = jaxops.optim.to_dense_state(jnp.ones(2), state)
        >>> updates, dense_state = optax.adam(0.1).update(jnp.ones(2), dense_state)
    """
    _check_state("to_dense_state", state)
    params, state = catch_up(params, state)
    return params, _without_marks(state)


def from_dense_state(
    opt: optax.GradientTransformation, params: PyTree, dense_state: PyTree
) -> PyTree:
    """Convert the state of a dense run, to continue training with ``catch_up=True``.

    Args:
        opt: The optimizer to continue with, which may be a chain or a wrapper.
        params: The parameters.
        dense_state: The state of the same optimizer from optax, or without ``catch_up=True``.

    Returns:
        A state for ``opt`` in which every row is up to date. It shares the arrays of
        ``dense_state``.

    Raises:
        ValueError: If ``dense_state`` is not that of the same optimizer and parameters.

    Example:
        >>> opt, table = jaxops.optim.adam(0.1, catch_up=True), jnp.ones(2)
        >>> state = jaxops.optim.from_dense_state(opt, table, optax.adam(0.1).init(table))
        >>> updates, state = opt.update(jaxops.SelectedRows([1], 2, [1.0]), state)
    """
    fresh = opt.init(params)
    like, dense_state = _without_marks(fresh), without_counts(dense_state)
    arrays = _shapes(without_counts(like)), _shapes(dense_state)
    for expected, given in itertools.zip_longest(*arrays, fillvalue="no more arrays"):
        if expected != given:
            raise ValueError(
                "from_dense_state: dense_state must be the state of the same optimizer without "
                f"catch_up, for the same parameters. Expected {expected}, got {given}"
            )

    def with_moments(node: PyTree, dense: PyTree) -> PyTree:
        return node._replace(inner_state=dense) if _is_catch_up_state(node) else dense

    dense_state = with_counts_like(like, dense_state)
    return jax.tree.map(with_moments, fresh, dense_state, is_leaf=_is_catch_up_state)


def _check_state(op: str, state: PyTree) -> None:
    """Raise unless ``state`` has a `CatchUpState`, since doing nothing would look like success."""
    for_nnx = "For an nnx.Optimizer, call jaxops.nnx.catch_up(model, optimizer)."
    refuse_untyped(op, state, CatchUpState, "row_marks", for_nnx)
    found = states_within(state, CatchUpState)
    if not found:
        raise ValueError(
            f"{op}: the state must be that of an optimizer with catch_up=True, got a "
            f"{type(state).__name__} that holds none. Leave out the call for other optimizers, and "
            "for sgd without momentum: their rows never lag, so there is nothing to catch up."
        )
    if not all(jax.tree_util.all_leaves([own.latest.step]) for own in found):
        raise TypeError(f"{op}: the state must hold arrays, got variables. {for_nnx}")


def _catch_up(
    params: Mapping[KeyPath, jax.Array], state: CatchUpState, rows: Mapping[KeyPath, PyTree]
) -> tuple[dict[KeyPath, jax.Array], CatchUpState]:
    by_path = by_parameter.rows_by_path(state, params)
    some = {path: x for path, x in rows.items() if path in by_path and x is not None}
    for path, clock in by_parameter.clocks_by_path(state, list(some)).items():
        by_path[path] = _resume_rows(
            by_path[path], clock, some[path], path, by_parameter.rounding_counts(state)
        )
    whole = {path: x for path, x in by_path.items() if path not in some and passes.may_lag(x)}
    by_path |= passes.make_current(state, whole)
    current = {path: jnp.asarray(x.param) for path, x in by_path.items()}
    return current, by_parameter.with_rows(state, by_path)


def _resume_rows(table: Rows, clock: Clock, ids: PyTree, path: KeyPath, counts: Arrays) -> Rows:
    param, levels = jnp.asarray(table.param), None
    if isinstance(ids, StackRows):
        table = table._replace(
            mark=jax.tree.map(partial(for_each_row, shape=param.shape[:2]), table.mark)
        )
        ids, param, levels = ids.numbers, stacks.flattened(param), len(param)
    rows = _zero_gradient(param, ids, f"rows{keystr(path)}")
    if rows.rows.size == 0:
        return table
    return on_some_rows(resumed, Arguments(table, (clock, clock.now.step), levels), rows, counts)


def _zero_gradient(param: jax.Array, rows: PyTree, name: str) -> Summands:
    """A zero gradient that touches ``rows``, which tells `on_some_rows` where to run."""
    if param.ndim == 0:
        raise ValueError(f"catch_up: {name} must be None, because that parameter is a scalar")
    height, *row_shape = param.shape
    rows = jnp.asarray(as_ids("catch_up", name, rows, height))
    if goes_to_owners(rows, param):
        rows = saturate_to_int32(sharding.flatten_split(rows, rows.ndim, sharding.spec(param)[0]))
        zeros = per_row(jnp.zeros_like(rows, param.dtype), param.ndim)
        return planned(rows, Terms(jnp.broadcast_to(zeros, (rows.size, *row_shape))), height)
    rows = saturate_to_int32(sharding.unsplit(rows, rows.ndim).ravel())
    slots = most_distinct_rows(rows.size, height)
    distinct, _ = plan_sums(rows, Terms(rows), height, slots)
    return Sums(distinct, jnp.zeros_like(distinct, param.dtype, shape=(slots, *row_shape)), None)


def _is_catch_up_state(node: PyTree) -> bool:
    return isinstance(node, CatchUpState)


def _without_marks(state: PyTree) -> PyTree:
    def dense(node: PyTree) -> PyTree:
        return node.inner_state if _is_catch_up_state(node) else node

    return jax.tree.map(dense, state, is_leaf=_is_catch_up_state)


def _shapes(state: PyTree) -> list[str]:
    return [
        f"state{keystr(path)} of shape {np.shape(x)}"
        for path, x in jax.tree.leaves_with_path(state)
    ]
