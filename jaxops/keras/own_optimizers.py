"""Keras's own optimizers, as optax chains whose state lives in the Keras optimizer's variables.

The user's optimizer object stays the model's, with the variables that Keras gives it. So callbacks
and saved files see nothing of jaxops. The rules differ from those of optax's optimizers:

- Adam adds epsilon to the uncorrected ``sqrt(v)``, and puts both bias corrections into the rate.
- SGD multiplies by the learning rate before the momentum, so a new rate does not rescale it.
- Every optimizer can have decoupled weight decay, which is scaled by the learning rate.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from jaxops._base.dtypes import is_narrow_float
from jaxops._jax.pytrees import PyTree
from jaxops.keras.weight_decay import decayed_variables
from jaxops.optim._catch_up import forecasts
from jaxops.optim._catch_up.optimizer import caught_up
from jaxops.optim._clipping import clip_by_global_norm
from jaxops.optim._lagging import CatchUpState
from jaxops.optim._lazy.transformation import lazy

_Schedule: TypeAlias = Callable[[PyTree], jax.Array]

_REFUSED_SETTINGS = {
    "amsgrad": "Leave it out",
    "use_ema": "Leave it out",
    "gradient_accumulation_steps": "Use jaxops.optim.accumulate around a jaxops.optim optimizer",
}


class _Stage(NamedTuple):
    """A part of a chain, and for each field of its state, how Keras's variables' names end."""

    tx: PyTree
    fields: Mapping[str, str] = {}


@dataclass(frozen=True)
class _Rule:
    """One step of an optimizer, before weight decay. See `forecasts.of_weights` for the numbers."""

    stages: Sequence[_Stage]
    weight: optax.ScalarOrSchedule = 0.0
    momentum: float = 0.0
    averaging: float = 1.0
    adam_eps: float | None = None


def _sgd(optimizer: PyTree, rate: _Schedule, count: jax.Array) -> _Rule:
    stages, momentum = [_Stage(optax.scale(-rate(count)))], optimizer.momentum
    if momentum:
        stages.append(_Stage(optax.trace(momentum, optimizer.nesterov), {"trace": "momentum"}))
    return _Rule(stages, momentum if optimizer.nesterov else 1.0, momentum)


def _adagrad(optimizer: PyTree, rate: _Schedule, count: jax.Array) -> _Rule:
    scaling = _Stage(optax.scale_by_rss(eps=optimizer.epsilon), {"sum_of_squares": "accumulator"})
    return _Rule([scaling, _Stage(optax.scale(-rate(count)))])


def _rmsprop(optimizer: PyTree, rate: _Schedule, count: jax.Array) -> _Rule:
    scale_by = optax.scale_by_stddev if optimizer.centered else optax.scale_by_rms
    fields = {"nu": "velocity"} | ({"mu": "average_gradient"} if optimizer.centered else {})
    stages = [_Stage(scale_by(optimizer.rho, optimizer.epsilon), fields)]
    stages.append(_Stage(optax.scale(rate(count))))
    if optimizer.momentum:
        stages.append(_Stage(optax.trace(optimizer.momentum), {"trace": "momentum"}))
    return _Rule([*stages, _Stage(optax.scale(-1.0))], -1.0, optimizer.momentum, optimizer.rho)


def _adam(optimizer: PyTree, rate: _Schedule, count: jax.Array) -> _Rule:
    b1, b2, eps = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon

    def weight(count: PyTree) -> jax.Array:
        first, second = (-jnp.expm1((count + 1.0) * jnp.log(b)) for b in (b1, b2))
        return -rate(count) * jnp.sqrt(second) / first

    # At the largest step count, optax's own bias corrections are both 1.
    adam, largest = optax.scale_by_adam(b1, b2, eps), jnp.int32(np.iinfo(np.int32).max)
    uncorrected = adam._replace(
        init=lambda params: optax.tree.set(adam.init(params), count=largest)
    )
    moments = _Stage(uncorrected, {"mu": "momentum", "nu": "velocity"})
    return _Rule([moments, _Stage(optax.scale(weight(count)))], weight, b1, b2, eps)


_RULES: Mapping[type, Callable[[PyTree, _Schedule, jax.Array], _Rule]] = {
    keras.optimizers.SGD: _sgd,
    keras.optimizers.Adagrad: _adagrad,
    keras.optimizers.RMSprop: _rmsprop,
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
}


def check_optimizer(optimizer: PyTree) -> None:
    """Raise unless `OwnOptimizerStep` gives the result of this Keras optimizer."""
    name = type(optimizer).__name__
    if type(optimizer) not in _RULES:
        raise TypeError(
            "keras.compile: optimizer must be Keras's SGD, Adagrad, RMSprop, Adam or AdamW, and "
            f"not a subclass, or else an optimizer of jaxops.optim; got {name}. For another rule, "
            "wrap optax's, as in jaxops.optim.lazy(optax.lion(1e-4))."
        )
    for setting, remedy in _REFUSED_SETTINGS.items():
        if getattr(optimizer, setting, None):
            raise ValueError(
                f"keras.compile: a sparse step cannot give the result of {name} with {setting}. "
                f"{remedy}, or train with model.compile."
            )
    momentum = getattr(optimizer, "beta_1", None) or getattr(optimizer, "momentum", 0)
    if momentum**2 >= getattr(optimizer, "beta_2", 1):
        raise ValueError(
            f"keras.compile: a sparse step needs a momentum below 1, or for Adam a beta_1 below "
            f"sqrt(beta_2), so that a row with no gradient comes to rest; {name} has {momentum}. "
            "Lower it, or train with model.compile."
        )


def check_weight_count(built_for: int, count: int) -> None:
    if built_for != count:
        raise ValueError(
            f"The optimizer was built for {built_for} trainable weights, and the model has "
            f"{count}. After freezing or unfreezing a layer, call jaxops.keras.compile again, with "
            "a new optimizer."
        )


class OwnOptimizerStep:
    """A Keras optimizer in one traced step. Use it in a ``StatelessScope`` of its variables.

    Its *private state* is what no Keras variable holds: for each row, when that was last current.

    Attributes:
        tx: The optimizer as an optax transformation.
    """

    def __init__(self, optimizer: PyTree, variables: Sequence[PyTree]) -> None:
        _check_variables(variables)
        self._optimizer, self._weight_count = optimizer, len(variables)
        self._values = [(v, v.value) for v in optimizer.variables]
        count = optimizer.iterations.value
        rule = _RULES[type(optimizer)](optimizer, self._rate, count)
        self._stages, shrink, mask = list(rule.stages), None, None
        if optimizer.weight_decay and any(decayed := decayed_variables(optimizer, variables)):
            shrink, mask = self._shrink, None if all(decayed) else decayed
            self._stages.append(_Stage(optax.add_decayed_weights(-shrink(count), mask)))
        chain = optax.chain(*(stage.tx for stage in self._stages))
        if shrink is None and not rule.momentum and rule.averaging == 1:
            self._rows = lazy(chain, last=True)  # A zero gradient changes nothing.
        else:
            forecast = forecasts.of_weights(
                f"keras.compile with {type(optimizer).__name__}",
                count,
                rule.weight,
                shrink,
                mask,
                momentum=rule.momentum,
                averaging=rule.averaging,
                adam_eps=rule.adam_eps,
            )
            self._rows = caught_up(chain, forecast)
        self.tx = optax.GradientTransformationExtraArgs(self._rows.init, self._update)

    def first_private_state(self, params: PyTree) -> CatchUpState | None:
        """The private state while every row is current."""
        state = self._rows.init(params)
        return state._replace(inner_state=None) if isinstance(state, CatchUpState) else None

    def read(self, params: PyTree, private: CatchUpState | None) -> PyTree:
        """The state of ``tx``."""
        states = tuple(
            stage.tx.init(params)._replace(
                **{field: [v.value for v in self._named(x)] for field, x in stage.fields.items()}
            )
            for stage in self._stages
        )
        return states if private is None else private._replace(inner_state=states)

    def write(self, state: PyTree) -> CatchUpState | None:
        """Assign the state of ``tx`` to Keras's variables, and return the private state."""
        may_lag = isinstance(state, CatchUpState)
        for stage, own in zip(self._stages, state.inner_state if may_lag else state):
            for field, ending in stage.fields.items():
                for variable, value in zip(self._named(ending), getattr(own, field)):
                    variable.assign(value)
        return state._replace(inner_state=None) if may_lag else None

    def _named(self, ending: str) -> list[PyTree]:
        found = [v for v in self._optimizer.variables if v.name.endswith(f"_{ending}")]
        check_weight_count(len(found), self._weight_count)
        return found

    def _rate(self, count: PyTree) -> jax.Array:
        """The learning rate that Keras would use after ``count`` steps."""
        with keras.StatelessScope([*self._values, (self._optimizer.iterations, count)]):
            return keras.ops.convert_to_tensor(self._optimizer.learning_rate)

    def _shrink(self, count: PyTree) -> jax.Array:
        return self._rate(count) * self._optimizer.weight_decay

    def _update(self, updates: PyTree, state: PyTree, params: PyTree = None, **_: PyTree) -> PyTree:
        if (factor := self._optimizer.loss_scale_factor) is not None:
            updates = [g / factor for g in updates]
        return self._rows.update(_clipped(self._optimizer, updates), state, params)


def _clipped(optimizer: PyTree, grads: list[PyTree]) -> list[PyTree]:
    def apply(tx: optax.GradientTransformation, tree: PyTree) -> PyTree:
        return tx.update(tree, optax.EmptyState())[0]

    if (optimizer.clipnorm or 0) > 0:
        return [apply(clip_by_global_norm(optimizer.clipnorm), g) for g in grads]
    if (optimizer.global_clipnorm or 0) > 0:
        return apply(clip_by_global_norm(optimizer.global_clipnorm), grads)
    if (optimizer.clipvalue or 0) > 0:
        return apply(lazy(optax.clip(optimizer.clipvalue)), grads)
    return grads


def _check_variables(variables: Sequence[PyTree]) -> None:
    for variable in variables:
        if is_narrow_float(jnp.dtype(variable.dtype)):
            raise ValueError(
                f"keras.compile: the weight {variable.path} has the dtype {variable.dtype}, and a "
                "sparse step cannot match how Keras's optimizers round such a weight. Use a mixed "
                "precision policy, whose weights are float32, or an optimizer of jaxops.optim."
            )
