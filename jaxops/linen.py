"""A whole training step for a Flax Linen ``TrainState``, and catching its rows up."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import jax

from jaxops import optim
from jaxops._jax.pytrees import PyTree
from jaxops.autodiff.grad import value_and_grad
from jaxops.autodiff.traced import Sparsity
from jaxops.optim._lagging import lagging_paths
from jaxops.training.optimizer_errors import call_optimizer
from jaxops.training.shared import (
    DonatingStep,
    after_catching_up,
    check_loss,
    is_traced,
    rows_to_catch_up,
)
from jaxops.training.step import Jitted, Result_co

__all__ = ["catch_up", "make_step"]

TrainState = TypeVar("TrainState")

# If the parameters have this collection, a `TrainState` gives its optimizer only their "params".
_FP8_SCALES = "_overwrite_with_gradient"


class _TrainStateStep(Jitted, Protocol[Result_co]):
    """The static type of what `make_step` returns."""

    def __call__(
        self, state: TrainState, /, *batch: PyTree, **named: PyTree
    ) -> tuple[TrainState, Result_co]: ...


def make_step(
    loss_fn: Callable[..., Result_co], *, has_aux: bool = False, sparse: Sparsity = "auto"
) -> _TrainStateStep[Result_co]:
    """`jaxops.make_step` for a ``TrainState``, whose ``apply_gradients`` makes the update.

    If its optimizer has ``catch_up=True``, the rows that the loss reads are caught up first.

    Args:
        loss_fn: A function of the ``TrainState``, and then of the batch. It is differentiated in
            ``state.params``, and may read any other field, such as ``step`` or ``batch_stats``.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``. New batch statistics go in ``aux``.
        sparse: As for `jaxops.grad`, for ``state.params``.

    Returns:
        ``step(state, *batch)``, which returns the new state and what ``loss_fn`` returned. It
        donates ``state``, so the old one cannot be used again.

    Raises:
        TypeError: If ``loss_fn`` is not callable. From the step, if ``state`` is no ``TrainState``.
        ValueError: From the step, as for `jaxops.make_step`.

    Example:
        >>> from flax.training.train_state import TrainState
        >>> params, opt = {"table": jnp.ones(3)}, jaxops.optim.sgd(0.5)
        >>> state = TrainState.create(apply_fn=None, params=params, tx=opt)
        >>> step = jaxops.linen.make_step(lambda state, ids: state.params["table"][ids].sum())
        >>> state, loss = step(state, jnp.array([2, 2]))
        >>> print(state.params["table"], loss)
        [1. 1. 0.] 2.0
    """
    op = "linen.make_step"
    check_loss(op, loss_fn)

    def step(state: PyTree, /, *batch: PyTree, **named: PyTree) -> tuple[PyTree, PyTree]:
        _check_train_state(op, state)

        def loss(params: PyTree) -> PyTree:
            return loss_fn(state.replace(params=params), *batch, **named)

        current, found = state, None
        if lagging_paths(state.opt_state):
            loss = jax.jit(loss)  # Traced once, so both uses see the same ids.
            found = rows_to_catch_up(loss, state.params)
            current = _catch_up(state, found.rows)
        value, grads = value_and_grad(loss, has_aux=has_aux, sparse=sparse)(current.params)
        grads = after_catching_up(grads, found)
        return call_optimizer(
            op, lambda grads: current.apply_gradients(grads=grads), grads, state.opt_state
        ), value

    return DonatingStep(op, jax.jit(step, donate_argnums=0), donated=1)


def catch_up(state: TrainState, rows: PyTree = None) -> TrainState:
    """`jaxops.optim.catch_up` for a ``TrainState``. Call it before evaluating or exporting.

    Args:
        state: The state. It is donated, so the old one cannot be used again.
        rows: A tree like ``state.params``, as for `jaxops.optim.catch_up`. None means every row.

    Returns:
        The state, in which those rows hold what the dense optimizer's would.

    Raises:
        TypeError: If ``state`` is no ``TrainState``, and as for `jaxops.optim.catch_up`.
        ValueError: As for `jaxops.optim.catch_up`.

    Example:
        >>> from flax.training.train_state import TrainState
        >>> opt = jaxops.optim.sgd(1.0, momentum=0.5, catch_up=True)
        >>> state = TrainState.create(apply_fn=None, params={"table": jnp.zeros(2)}, tx=opt)
        >>> step = jaxops.linen.make_step(lambda state, row: -state.params["table"][row])
        >>> for row in (0, 1, 1):
        ...     state, _ = step(state, row)
        >>> print(jaxops.linen.catch_up(state).params["table"].round(2))
        [1.75 2.5 ]
    """
    _check_train_state("linen.catch_up", state)
    return (_catch_up if is_traced(state) else _catch_up_in_place)(state, rows)


def _catch_up(state: PyTree, rows: PyTree) -> PyTree:
    if not (isinstance(state.params, Mapping) and _FP8_SCALES in state.params):
        params, opt_state = optim.catch_up(state.params, state.opt_state, rows)
        return state.replace(params=params, opt_state=opt_state)
    rows = None if rows is None else rows.get("params")
    trained, opt_state = optim.catch_up(state.params["params"], state.opt_state, rows)
    params = jax.tree.unflatten(
        jax.tree.structure(state.params), jax.tree.leaves({**state.params, "params": trained})
    )
    return state.replace(params=params, opt_state=opt_state)


_catch_up_in_place = DonatingStep("linen.catch_up", jax.jit(_catch_up, donate_argnums=0), donated=1)


def _check_train_state(op: str, state: object) -> None:
    if not all(hasattr(state, x) for x in ("params", "opt_state", "replace", "apply_gradients")):
        raise TypeError(f"{op}: state must be a Flax TrainState, got {type(state).__name__}")
