"""Calling the optimizer of a step, and finding the parameter whose gradient it cannot take."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import jax
import optax
from jax.tree_util import keystr

from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.optim._accumulate import ACCUMULATE_STATES
from jaxops.optim._trees import states_within
from jaxops.sparse.sealing import SHORT_REMEDY
from jaxops.sparse.selected_rows import is_sparse

Result = TypeVar("Result")

_LABELS = (
    " If optax.partition or optax.masked has a function for its labels or mask, that function is "
    "given the gradient too: call it once on the parameters, and pass the tree that it returns."
)


def call_optimizer(
    op: str,
    update: Callable[[PyTree], Result],
    grads: PyTree,
    state: PyTree,
    trial: Callable[[PyTree], object] | None = None,
) -> Result:
    """``update(grads)``. If that changes objects in place, ``trial`` does the same to copies.

    A parameter that the loss does not read has a `SelectedRows` with no slots, even if it is a
    dense layer. Where its optimizer cannot take that, as plain optax cannot, it gets dense zeros
    instead.
    """
    try:
        return update(grads)
    except Exception as error:  # There is no telling how a foreign transformation fails.
        _refuse_guard_around_accumulate(error, state)
        sparse = {
            path: g for path, g in jax.tree.leaves_with_path(grads, is_sparse) if is_sparse(g)
        }

        def works(kept: Collection[KeyPath]) -> bool:
            try:
                jax.eval_shape(lambda: (trial or update)(_densified(grads, sparse.keys() - kept)))
            except Exception:
                return False
            return True

        if not sparse or not works(()):
            raise
        read = [path for path, g in sparse.items() if len(g.value)]
        if (path := next(_failing(read, works), None)) is None:
            unread = [path for path in sparse if path not in read]
            return update(_densified(grads, set(_failing(unread, works))))
        if SHORT_REMEDY not in str(error):  # It is an error of our own, which names the cause.
            raise
        raise TypeError(
            f"{op}: the gradient of params{keystr(path)} is a jaxops.SelectedRows, and reaches a "
            "transformation that takes only arrays, as those of plain optax do. Use a jaxops.optim "
            "optimizer and jaxops.optim.clip_by_global_norm, wrap the transformation in "
            "jaxops.optim.lazy, or put jaxops.optim.densify() before it. Or pass sparse=False for "
            f"that parameter.{_LABELS if states_within(state, optax.MaskedState) else ''}"
        ) from error


def _failing(
    paths: Sequence[KeyPath], works: Callable[[Sequence[KeyPath]], bool]
) -> Iterator[KeyPath]:
    """Those of ``paths`` whose gradients must be dense, found by bisection."""
    if not paths or works(paths):
        return
    if len(paths) == 1:
        yield paths[0]
        return
    yield from _failing(paths[: len(paths) // 2], works)
    yield from _failing(paths[len(paths) // 2 :], works)


def _densified(grads: PyTree, paths: Collection[KeyPath]) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, g: g.to_dense() if path in paths else g, grads, is_leaf=is_sparse
    )


def _refuse_guard_around_accumulate(error: Exception, state: PyTree) -> None:
    guards = states_within(state, optax.ApplyIfFiniteState)
    if "cond" in str(error) and any(states_within(guards, kind) for kind in ACCUMULATE_STATES):
        raise TypeError(
            "optax.apply_if_finite cannot go around accumulate, whose updates have the slots of "
            "several gradients. Put it inside, or give accumulate "
            "should_skip_update_fn=optax.skip_not_finite."
        ) from error
