"""Putting the sparse step into a Keras model, through methods that Keras lets a model override.

During an epoch Keras keeps the weights out of their variables, and it calls ``state_sync`` before
anyone may read them. That is where every row is caught up. The overrides are attributes of the one
model, whose class stays as it is, so a saved model holds nothing of jaxops.
"""

import itertools
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import jax
import keras
import optax

from jaxops._jax.pytrees import PyTree
from jaxops.keras.dense_tables import Wish
from jaxops.keras.loss_scaling import inner_optimizer
from jaxops.keras.optax_optimizers import OptaxOptimizer
from jaxops.keras.own_optimizers import check_optimizer
from jaxops.keras.step import SparseStep, State
from jaxops.optim._lagging import lagging_paths

_OVERRIDDEN = ("compile", "fit", "get_compile_config", "make_train_function", "state_sync")


def compile_with_hooks(
    model: PyTree, optimizer: PyTree, sparse: Wish | Mapping[str, Wish], options: PyTree
) -> None:
    _check_model(model)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = OptaxOptimizer(optimizer)
    optimizer = keras.optimizers.get(optimizer)
    if not isinstance(inner_optimizer(optimizer), OptaxOptimizer):
        check_optimizer(inner_optimizer(optimizer))
    model.compile(optimizer=optimizer, **options)
    _check_setting(model)
    if isinstance(inner_optimizer(optimizer), OptaxOptimizer) and model.built:
        model.optimizer.build(model.trainable_variables)  # So that `load_weights` can fill it.
    hooks = _Hooks(model, sparse)
    for name in _OVERRIDDEN:
        setattr(model, name, getattr(hooks, name))


class _Hooks:
    """The methods that override those of one model."""

    def __init__(self, model: PyTree, sparse: Wish | Mapping[str, Wish]) -> None:
        self._model, self._keras = model, type(model)
        self._optimizer = inner_optimizer(model.optimizer)
        self._sparse = sparse
        # The result of the last step, until it is in the model's variables.
        self._pending: State | None = None
        # Within `fit`, what was last put into those variables.
        self._synced: State | None = None
        self._is_fitting = False
        if isinstance(self._optimizer, OptaxOptimizer):
            self._optimizer.held.sync = self.state_sync
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Make new functions, so that JAX traces them with the model's present settings."""
        self._step = SparseStep(self._model, self._sparse)
        self._catch_up = jax.jit(self._step.catch_up, donate_argnums=0)
        self._model.train_step = self._step.train
        # The private state of one of Keras's optimizers, in a list that is empty until it is known.
        self._private: list[PyTree] = []

    def compile(self, *args: PyTree, **options: PyTree) -> None:
        """Return the model to Keras's own step."""
        self.state_sync()
        for name in (*_OVERRIDDEN, "train_step"):
            delattr(self._model, name)
        self._model.compile(*args, **options)

    def fit(self, *args: PyTree, **options: PyTree) -> PyTree:
        """Keras's ``Model.fit``."""
        self._is_fitting = True
        try:
            return self._keras.fit(self._model, *args, **options)
        finally:
            self._synced, self._is_fitting = None, False

    def get_compile_config(self) -> PyTree:
        """Keras cannot rebuild an optax optimizer, so such a model is saved as not compiled."""
        if isinstance(self._optimizer, OptaxOptimizer):
            return {}
        return self._keras.get_compile_config(self._model)

    def make_train_function(self, force: bool = False) -> None:
        model = self._model
        if model.train_function is not None and not force:
            return
        _check_setting(model)
        self.state_sync()
        self._start_afresh()
        self._keras.make_train_function(model, force=True)
        jitted = model.train_function

        def train_function(lists: PyTree, batches: Iterator[PyTree]) -> PyTree:
            try:
                first = next(batches)  # Waiting for data stays open to Ctrl-C.
                state = self._pending or State._make([*lists, self._private_state(lists)])
                with _delaying_interrupts():
                    logs, self._pending = jitted(state, itertools.chain([first], batches))
                    return logs, self._pending[:4]
            except BaseException:  # Keras has emptied the variables, and may have no other copy.
                if self._pending is None:
                    self._assign(lists)
                else:
                    self.state_sync()
                raise

        model.train_function = train_function

    def state_sync(self) -> None:
        if self._pending is None:
            self._keras.state_sync(self._model)
            # If validation fails, Keras goes back to the arrays that catching up has donated.
            if self._synced and self._model.trainable_variables[0].value.is_deleted():
                self._assign(self._synced)
            return
        with _delaying_interrupts():
            state, self._pending = self._pending, None
            if lagging_paths(state.private):
                state = self._catch_up(state)
            self._synced = state if self._is_fitting else None
            self._keras.state_sync(self._model)
            self._assign(state)
            if isinstance(self._optimizer, OptaxOptimizer):
                self._optimizer.held.state = state.private
            else:
                self._private = [state.private]

    def _assign(self, lists: PyTree) -> None:
        model = self._model
        weights = model.trainable_variables, model.non_trainable_variables
        groups = *weights, model.optimizer.variables, model.metrics_variables
        for variables, values in zip(groups, lists):
            for variable, value in zip(variables, values):
                variable.assign(value)

    def _private_state(self, lists: PyTree) -> PyTree:
        if isinstance(self._optimizer, OptaxOptimizer):
            return self._optimizer.held.state
        if self._private:
            return self._private[0]
        return jax.jit(self._step.first_private_state)(lists[0], lists[2])


@contextmanager
def _delaying_interrupts() -> Iterator[None]:
    """Between donating the weights and storing the new ones, Ctrl-C would lose them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


def _check_model(model: PyTree) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"keras.compile: model must be a keras.Model, got {type(model).__name__}")
    if keras.backend.backend() != "jax" or keras.config.is_nnx_enabled():
        raise ValueError(
            "keras.compile needs Keras's JAX backend, without NNX. Set KERAS_BACKEND=jax, and "
            "leave KERAS_NNX_ENABLED unset, before importing Keras."
        )
    step = getattr(model.train_step, "__func__", None)
    if step not in (keras.Model.train_step, SparseStep.train):
        raise TypeError(
            f"keras.compile replaces train_step, and {type(model).__name__} has its own. If that "
            "only computes another loss or other metrics, override compute_loss or compute_metrics "
            "instead. Otherwise, write the loop with jaxops.make_step and model.stateless_call."
        )


def _check_setting(model: PyTree) -> None:
    if keras.distribution.distribution() is not None:
        raise ValueError(
            "keras.compile does not work under keras.distribution. Train on one device, or use "
            "model.compile, or write the loop with jaxops.make_step and model.stateless_call."
        )
    if model.run_eagerly or not model.jit_compile:
        raise ValueError(
            "keras.compile needs jit_compile=True and run_eagerly=False, because a step that is "
            "not jitted copies every table. To debug eagerly, use model.compile."
        )
