"""The pure functions that train a Keras model: a step, and catching every row up."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import jax
import keras
import optax

from jaxops._jax.pytrees import PyTree
from jaxops.keras import dense_tables
from jaxops.keras.dense_tables import Wish
from jaxops.keras.loss_scaling import inner_optimizer, update_if_finite
from jaxops.keras.optax_optimizers import OptaxOptimizer, OptaxStep
from jaxops.keras.own_optimizers import OwnOptimizerStep
from jaxops.optim._accumulate import ACCUMULATE_STATES
from jaxops.optim._catch_up.states import catch_up
from jaxops.optim._trees import states_within
from jaxops.training.step import train


class State(NamedTuple):
    """The four lists of Keras's ``train_step``, and the optimizer state that is in none."""

    trainable: list[jax.Array]
    non_trainable: list[jax.Array]
    optimizer: list[jax.Array]
    metrics: list[jax.Array]
    private: PyTree


class SparseStep:
    """The functions for one compiled model."""

    def __init__(self, model: PyTree, sparse: Wish | Mapping[str, Wish]) -> None:
        self._model, self._sparse, self._has_warned = model, sparse, False

    def train(self, state: State, data: PyTree) -> tuple[PyTree, State]:
        """In place of Keras's ``train_step``."""
        try:
            return self._train(state, data)
        except (TypeError, ValueError) as error:
            if found := re.search(r"(?:params|args\[0\])\[(\d+)\]", str(error)):
                path = self._model.trainable_variables[int(found[1])].path
                error.add_note(f"{found[0]} is the weight {path} of the Keras model.")
            raise

    def _train(self, state: State, data: PyTree) -> tuple[PyTree, State]:
        model, (x, y, sample_weight) = self._model, keras.utils.unpack_x_y_sample_weight(data)

        _check_accumulation(model, state.private)

        @jax.jit
        def loss_fn(params: list[jax.Array]) -> PyTree:
            old = state.non_trainable, state.metrics
            loss, (unscaled, y_pred, *new) = model.compute_loss_and_updates(
                params, *old, x, y, sample_weight, True, optimizer_variables=state.optimizer
            )
            # Returning a frozen table could copy it.
            changed = jax.tree.map(lambda a, b: None if a is b else b, old, tuple(new))
            return loss, (unscaled, y_pred, changed)

        wishes = dense_tables.wishes_for(model, self._sparse)
        if not self._has_warned:
            self._has_warned = True
            dense_tables.warn_of_dense_tables(model, loss_fn, state.trainable, wishes)
        with _variables_of(model.optimizer.variables, state.optimizer) as values:
            own = self._optimizer_step()
            params, opt_state, (_, (loss, y_pred, changed)) = train(
                self._counting(own.tx),
                True,
                dense_tables.without_constrained(model, wishes),
                loss_fn,
                state.trainable,
                own.read(state.trainable, state.private),
            )
            private = own.write(opt_state)
        constraints = (v.constraint for v in model.trainable_variables)
        params = [p if fun is None else fun(p) for fun, p in zip(constraints, params)]
        non_trainable, metrics = jax.tree.map(
            lambda a, b: a if b is None else b, (state.non_trainable, state.metrics), changed
        )
        with _variables_of(model.metrics_variables, metrics) as metrics:
            batch_size = next(own for own in keras.tree.flatten(x) if own is not None).shape[0]
            # The first metric is the mean of the loss, unless a subclass overrides the property.
            keras.Model.metrics.fget(model)[0].update_state(loss, sample_weight=batch_size)
            logs = model.compute_metrics(x, y, y_pred, sample_weight)
        return logs, State(params, non_trainable, values, metrics, private)

    def catch_up(self, state: State) -> State:
        """Give every row the steps that it missed."""
        with _variables_of(self._model.optimizer.variables, state.optimizer) as values:
            own = self._optimizer_step()
            params, opt_state = catch_up(state.trainable, own.read(state.trainable, state.private))
            private = own.write(opt_state)
        return state._replace(trainable=params, optimizer=values, private=private)

    def first_private_state(self, params: list[jax.Array], values: list[jax.Array]) -> PyTree:
        """For one of Keras's own optimizers, whose variables have these ``values``."""
        with _variables_of(self._model.optimizer.variables, values):
            optimizer = inner_optimizer(self._model.optimizer)
            own = OwnOptimizerStep(optimizer, self._model.trainable_variables)
            return own.first_private_state(params)

    def _optimizer_step(self) -> OwnOptimizerStep | OptaxStep:
        optimizer = inner_optimizer(self._model.optimizer)
        if isinstance(optimizer, OptaxOptimizer):
            return OptaxStep(optimizer, self._model.trainable_variables)
        return OwnOptimizerStep(optimizer, self._model.trainable_variables)

    def _counting(self, tx: PyTree) -> optax.GradientTransformationExtraArgs:
        """``tx`` with any loss scaling, which also advances the optimizer's ``iterations``."""
        optimizer = self._model.optimizer
        count = optimizer.iterations.value

        def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree) -> PyTree:
            if inner_optimizer(optimizer) is optimizer:
                optimizer.iterations.assign(count + 1)
                return tx.update(grads, state, params, **extra)
            updates, state, taken = update_if_finite(optimizer, tx, grads, state, params, **extra)
            optimizer.iterations.assign(count + taken.astype(count.dtype))
            return updates, state

        return tx._replace(update=update)


def _check_accumulation(model: PyTree, opt_state: PyTree) -> None:
    """The state of `accumulate` changes its shape, which a ``scan`` or a ``cond`` cannot allow."""
    scales_loss = inner_optimizer(model.optimizer) is not model.optimizer
    accumulates = any(states_within(opt_state, kind) for kind in ACCUMULATE_STATES)
    if accumulates and (scales_loss or model.steps_per_execution > 1):
        raise ValueError(
            "keras.compile: jaxops.optim.accumulate needs steps_per_execution=1, and no loss "
            "scaling. For mixed precision, use the policy mixed_bfloat16."
        )


@contextmanager
def _variables_of(variables: list[PyTree], values: list[jax.Array]) -> Iterator[list[jax.Array]]:
    """Give Keras variables traced values. On exit, the list that it yields has their last ones."""
    last: list[jax.Array] = []
    with keras.StatelessScope(list(zip(variables, values))) as scope:
        yield last
    last += map(scope.get_current_value, variables)
