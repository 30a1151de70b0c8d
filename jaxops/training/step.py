"""A whole training step, for those who have no loop of their own."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Protocol, TypeAlias, TypeVar

import jax
import optax

from jaxops._frontend.frameworks import holds_equinox_model
from jaxops._frontend.nnx_refusals import refuse_changing_nnx_model
from jaxops._jax.pytrees import PyTree
from jaxops.autodiff.grad import value_and_grad
from jaxops.autodiff.traced import Sparsity
from jaxops.optim._catch_up.states import catch_up
from jaxops.optim._lagging import lagging_paths
from jaxops.training.optimizer_errors import call_optimizer
from jaxops.training.shared import DonatingStep, after_catching_up, check_loss, rows_to_catch_up
from jaxops.training.updates import apply_updates

_Function: TypeAlias = Callable[..., PyTree]
_Results: TypeAlias = tuple[PyTree, PyTree, PyTree]

Params = TypeVar("Params")
State = TypeVar("State")
Result_co = TypeVar("Result_co", covariant=True)


class Jitted(Protocol):
    """The ahead-of-time methods that a training step shares with a ``jax.jit`` function."""

    lower: Callable[..., jax.stages.Lowered]
    trace: Callable[..., jax.stages.Traced]
    eval_shape: Callable[..., PyTree]


class TrainingStep(Jitted, Protocol[Result_co]):
    """The static type of what `make_step` returns.

    The batch is not checked against the annotations of the loss, because the step also takes NumPy
    arrays and Python scalars where the loss sees a ``jax.Array``.
    """

    def __call__(
        self, params: Params, state: State, /, *batch: PyTree, **named: PyTree
    ) -> tuple[Params, State, Result_co]: ...


def make_step(
    loss_fn: Callable[..., Result_co],
    opt: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    sparse: Sparsity = "auto",
) -> TrainingStep[Result_co]:
    """A jitted training step that updates its tables in place.

    If ``opt`` has ``catch_up=True``, the rows that the loss reads are caught up first.

    Args:
        loss_fn: A function of the parameters, and then of the batch. The parameters are a tree of
            arrays, or an Equinox model, whose floating arrays are trained.
        opt: The optimizer. If it takes extra arguments, it gets the loss as ``value``.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``.
        sparse: As for `grad`.

    Returns:
        ``step(params, state, *batch)``, which returns the new parameters, the new state and what
        ``loss_fn`` returned. It donates ``params`` and ``state``, so the old ones cannot be used
        again. An array that is in two places is copied first, and each place then trains alone.

    Raises:
        TypeError: If ``loss_fn`` is not callable, or ``opt`` is not an optax transformation.
            From the step, for Flax NNX variables that need `nnx.make_step`: those that are not
            parameters, and one that has two names.
        ValueError: From the step, if x64 is off and an integer in the batch does not fit 32 bits.

    Example:
        >>> opt, table = jaxops.optim.sgd(0.5), jnp.ones(3)
        >>> step = jaxops.make_step(lambda table, ids: table[ids].sum(), opt)
        >>> table, state, loss = step(table, opt.init(table), jnp.array([2, 2]))
        >>> print(table, loss)
        [1. 1. 0.] 2.0
    """
    check_loss("make_step", loss_fn)
    if not isinstance(opt, optax.GradientTransformation):
        raise TypeError(
            "make_step: opt must be an optax transformation, such as jaxops.optim.adam(1e-3), got "
            f"{type(opt).__name__}"
        )
    return _Step(loss_fn, partial(train, optax.with_extra_args_support(opt), has_aux, sparse))


def train(
    opt: optax.GradientTransformationExtraArgs,
    has_aux: bool,
    sparse: Sparsity,
    loss_fn: _Function,
    params: PyTree,
    state: PyTree,
    /,
    *batch: PyTree,
    **named: PyTree,
) -> _Results:
    """One step of `make_step`, not yet jitted."""
    refuse_changing_nnx_model("make_step", params)

    def loss_of(params: PyTree) -> PyTree:
        return loss_fn(params, *batch, **named)

    found = None
    if lagging_paths(state):
        loss_of = jax.jit(loss_of)  # Traced once, so both uses see the same ids.
        found = rows_to_catch_up(loss_of, params)
        params, state = catch_up(params, state, found.rows)
    value, grads = value_and_grad(loss_of, has_aux=has_aux, sparse=sparse)(params)
    grads = after_catching_up(grads, found)
    loss = value[0] if has_aux else value
    updates, state = call_optimizer(
        "make_step", lambda grads: opt.update(grads, state, params, value=loss), grads, state
    )
    return apply_updates(params, updates), state, value


class _Step(DonatingStep):
    """A `DonatingStep` that also accepts an Equinox model, which it runs under ``filter_jit``."""

    def __init__(self, loss_fn: _Function, train: Callable[..., _Results]) -> None:
        def step(params: PyTree, state: PyTree, /, *batch: PyTree, **named: PyTree) -> _Results:
            return train(loss_fn, params, state, *batch, **named)

        self._loss_fn, self._train = loss_fn, train
        super().__init__("make_step", jax.jit(step, donate_argnums=(0, 1)), donated=2)

    def _run(self, params: PyTree, state: PyTree, /, *batch: PyTree, **named: PyTree) -> _Results:
        if holds_equinox_model(params):
            return self._filtered((batch, named), params, state)
        return self._jitted(params, state, *batch, **named)

    @cached_property
    def _filtered(self) -> Callable[..., _Results]:
        import equinox

        def step(batch: PyTree, model: PyTree, state: PyTree) -> _Results:
            params, rest = equinox.partition(model, equinox.is_inexact_array)

            def loss_fn(params: PyTree) -> PyTree:
                return self._loss_fn(equinox.combine(params, rest), *batch[0], **batch[1])

            params, state, value = self._train(loss_fn, params, state)
            return equinox.combine(params, rest), state, value

        return equinox.filter_jit(step, donate="all-except-first")
