"""What the training steps of all frameworks share."""

from collections.abc import Callable
from dataclasses import replace

import jax

from jaxops._frontend.framework_errors import naming_the_framework_function
from jaxops._frontend.nnx_refusals import refuse_shared_nnx_variables
from jaxops._jax.pytrees import PyTree
from jaxops.lookups.rows_read import RowsFound, find_rows
from jaxops.sparse.selected_rows import assemble, is_sparse, parts_of
from jaxops.training import step_arguments


class DonatingStep:
    """A jitted function, with its ``lower`` and ``trace``, whose arguments are checked first.

    It donates its first ``donated`` arguments. The others are the batch.
    """

    def __init__(self, op: str, jitted: PyTree, donated: int) -> None:
        self._op, self._jitted, self._donated = op, jitted, donated
        self.lower, self.trace, self.eval_shape = jitted.lower, jitted.trace, jitted.eval_shape

    def __call__(self, /, *args: PyTree, **named: PyTree) -> PyTree:
        trained, batch = args[: self._donated], args[self._donated :]
        donated, kept = self._leaves(trained), jax.tree.leaves((batch, named))
        step_arguments.refuse_wide_integers(self._op, kept)
        if step_arguments.shares_arrays(donated, kept):
            trained = self._unshared(trained, step_arguments.copying_repeats(kept))
        return self._run(*trained, *batch, **named)

    def _leaves(self, trained: PyTree) -> list[object]:
        return jax.tree.leaves(trained)

    def _unshared(self, trained: PyTree, unshare: Callable[[PyTree], PyTree]) -> PyTree:
        refuse_shared_nnx_variables(self._op, trained[0])
        return jax.tree.map(unshare, trained)

    def _run(self, /, *args: PyTree, **named: PyTree) -> PyTree:
        return self._jitted(*args, **named)


def check_loss(op: str, loss_fn: object) -> None:
    if not callable(loss_fn):
        raise TypeError(f"{op}: loss_fn must be callable, got {type(loss_fn).__name__}")


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def rows_to_catch_up(loss_fn: Callable[[PyTree], PyTree], params: PyTree) -> RowsFound:
    """`find_rows`, with the errors of `grad` for a model that it cannot take."""
    with naming_the_framework_function(params, allow_int=False):
        return find_rows(loss_fn, params)


def after_catching_up(grads: PyTree, found: RowsFound | None) -> PyTree:
    """``grads``, with the hint that their rows are current, which spares the update that work."""
    if found is None:
        return grads
    leaves, tree = jax.tree.flatten(grads, is_sparse)
    hinted = (
        assemble(replace(parts_of("make_step", g), caught_up=is_covered)) if is_sparse(g) else g
        for g, is_covered in zip(leaves, found.covers_gradient, strict=True)
    )
    return jax.tree.unflatten(tree, hinted)
