"""A training step on an NNX model and its optimizer. This module imports Flax."""

from collections.abc import Callable
from functools import partial

import jax
import optax
from flax import nnx

from jaxops import optim
from jaxops._frontend.nnx_refusals import refuse_hijax_variables
from jaxops._jax.pytrees import PyTree
from jaxops.autodiff.traced import Sparsity
from jaxops.lookups.rows_read import RowsFound, find_rows
from jaxops.optim._lagging import lagging_paths
from jaxops.training.nnx_transform import differentiate
from jaxops.training.optimizer_errors import call_optimizer
from jaxops.training.shared import DonatingStep, after_catching_up, is_traced

# Whatever Flax's defaults are, shared variables stay shared and every change reaches the caller.
_jit: Callable[..., PyTree] = partial(nnx.jit, graph=True, graph_updates=True)


class _InPlace(DonatingStep):
    """A jitted function of a model and its optimizer, whose variables get the new arrays."""

    def __init__(self, op: str, fun: Callable[..., PyTree]) -> None:
        super().__init__(op, _jit(fun, donate_argnums=(0, 1)), donated=2)

    def __call__(
        self, model: PyTree, optimizer: PyTree, /, *args: PyTree, **named: PyTree
    ) -> PyTree:
        _check_optimizer(self._op, optimizer)
        return super().__call__(model, optimizer, *args, **named)

    def _leaves(self, trained: PyTree) -> list[object]:
        variables = nnx.to_flat_state(nnx.state(trained, graph=True)).leaves
        refuse_hijax_variables(self._op, variables)
        return jax.tree.leaves(variables)

    def _unshared(self, trained: PyTree, unshare: Callable[[PyTree], PyTree]) -> PyTree:
        nnx.update(trained, jax.tree.map(unshare, nnx.state(trained, graph=True)))
        return trained


def make_step(loss_fn: Callable[..., PyTree], has_aux: bool, sparse: Sparsity) -> _InPlace:
    def step(model: PyTree, optimizer: PyTree, /, *batch: PyTree, **named: PyTree) -> PyTree:
        def loss(model: PyTree, batch: PyTree, named: PyTree) -> PyTree:
            return loss_fn(model, *batch, **named)

        args, wrt, found = (model, batch, named), optimizer.wrt, None
        if lagging_paths(nnx.as_pure(optimizer.opt_state)):
            loss = _jit(loss)  # Traced once, so both uses see the same ids.
            found = _rows_read(loss, wrt, *args)
            _catch_up(model, optimizer, found.rows)
        value, grads = differentiate(
            loss,
            args,
            {},
            argnums=nnx.DiffState(0, wrt),
            has_aux=has_aux,
            sparse=sparse,
            gives_states=True,
        )
        grads = after_catching_up(grads, found)
        takes_loss = isinstance(optimizer.tx, optax.GradientTransformationExtraArgs)
        extra = {"value": value[0] if has_aux else value} if takes_loss else {}

        def update(model: PyTree, optimizer: PyTree, grads: PyTree) -> None:
            optimizer.update(model, grads, **extra)

        def on_copies(grads: PyTree) -> None:
            update(*nnx.clone((model, optimizer), graph=True), grads)

        in_place = partial(update, model, optimizer)
        call_optimizer("nnx.make_step", in_place, grads, optimizer.opt_state, trial=on_copies)
        return value

    return _InPlace("nnx.make_step", step)


def catch_up(model: PyTree, optimizer: PyTree, rows: PyTree) -> None:
    _check_optimizer("nnx.catch_up", optimizer)
    rows = nnx.as_pure(rows)
    (_catch_up if is_traced(optimizer) else _catch_up_in_place)(model, optimizer, rows)


def reset_rows(model: PyTree, optimizer: PyTree, new: PyTree) -> None:
    _check_optimizer("nnx.reset_rows", optimizer)
    new = nnx.as_pure(new)
    (_reset_rows if is_traced(optimizer) else _reset_rows_in_place)(model, optimizer, new)


def grow(model: PyTree, optimizer: PyTree, new_rows: PyTree) -> None:
    _check_optimizer("nnx.grow", optimizer)
    _edit(partial(optim.grow, optimizer.tx), model, optimizer, nnx.as_pure(new_rows))
    for _, layer in nnx.iter_graph(model, graph=True):
        if isinstance(layer, nnx.Embed):  # One that thinks it has a single row looks nothing up.
            layer.num_embeddings = len(layer.embedding)


def _edit(fun: Callable[..., PyTree], model: PyTree, optimizer: PyTree, argument: PyTree) -> None:
    """Replace the parameters and the optimizer's state with what ``fun`` makes of them."""
    params, state = nnx.as_pure((nnx.state(model, optimizer.wrt, graph=True), optimizer.opt_state))
    params, state = fun(params, state, argument)
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(state, graph=True))


def _catch_up(model: PyTree, optimizer: PyTree, rows: PyTree) -> None:
    _edit(optim.catch_up, model, optimizer, rows)


def _reset_rows(model: PyTree, optimizer: PyTree, new: PyTree) -> None:
    _edit(partial(optim.reset_rows, optimizer.tx), model, optimizer, new)


_catch_up_in_place = _InPlace("nnx.catch_up", _catch_up)
_reset_rows_in_place = _InPlace("nnx.reset_rows", _reset_rows)


def _rows_read(
    loss: Callable[..., PyTree], wrt: nnx.filterlib.Filter, model: PyTree, *others: PyTree
) -> RowsFound:
    """The loss runs on copies, so that the real run draws the same random numbers."""

    def on_copies(params: PyTree) -> PyTree:
        copy, *rest = nnx.clone((model, *others), graph=True)
        nnx.update(copy, params)
        return loss(copy, *rest)

    return find_rows(on_copies, nnx.as_pure(nnx.state(model, wrt, graph=True)))


def _check_optimizer(op: str, optimizer: object) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"{op}: the second argument must be the model's nnx.Optimizer, got "
            f"{type(optimizer).__name__}"
        )
