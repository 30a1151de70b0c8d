"""Evaluating an optimizer's schedules ahead, to compute the tails that `missed_steps` describes.

A forecast need not come true, because a step that departs from it revises the marks of all rows. So
a forecast leaves out anything that would make the tails so large that their difference loses
precision: learning rates far above the current one, and weight decay that is strong enough to
cancel the decay of a tail's terms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxops._jax.pytrees import PyTree
from jaxops.optim._catch_up.missed_steps import Revision, next_step
from jaxops.optim._lagging import Constants, Mark
from jaxops.optim._log_sums import LEAST_LOG

Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree] | None

# The most steps that a tail may take to fall below rounding: enough for a momentum of 0.9999.
_LONGEST_HORIZON = 2**19
# The strongest weight decay that is forecast, as a fraction of the decay of a tail's terms in one
# step, both measured as logarithms.
_MOST_SHRINK = 0.5
# A tail whose relative error is within this many machine epsilons needs no revision.
_ROUNDINGS = 16


class Outlook(NamedTuple):
    """The effect of each of the coming steps on a row that has no gradient.

    Attributes:
        weights: For each tail, the term of each step, before the decay of the momentum is applied.
        shrinks: With weight decay, the fraction of the parameter that each step takes away.
    """

    weights: tuple[jax.Array, ...]
    shrinks: jax.Array | None = None


@dataclass(frozen=True)
class Forecast:
    """What an optimizer will do to a row that gets no gradient.

    Attributes:
        outlook: ``(dense_state, constants, steps) -> Outlook``, for that number of coming steps.
        tail_count: The number of tails: 0 without momentum, 1 with momentum, and 2 for Adam.
        momentum: The decay rate of the momentum, such as Adam's ``b1``.
        averaging: The decay rate of the other moments, such as Adam's ``b2``.
        eps: Adam's ``eps``.
        eps_root: Adam's ``eps_root``.
        decays: Whether the optimizer has weight decay.
        mask: Which leaves get weight decay, as for ``optax.adamw``.
    """

    outlook: Callable[[PyTree, Constants, int], Outlook]
    tail_count: int
    momentum: float
    averaging: float = 1.0
    eps: float = 0.0
    eps_root: float = 0.0
    decays: bool = False
    mask: Mask = None

    def constants(self, dtype: DTypeLike) -> Constants:
        """The constants, with the decays first rounded to ``dtype``, as optax's are."""
        decays = np.array([self.momentum, self.averaging], dtype).tolist()
        logs = [math.log(decay) if decay else LEAST_LOG for decay in decays]
        # Never zero: a row whose moments are both zero must move by zero, and not by NaN.
        eps = max(self.eps, float(jnp.finfo(dtype).tiny))
        return Constants(*(jnp.array(x, dtype) for x in (*logs, eps, self.eps_root)))

    @property
    def slowest_ratio(self) -> float:
        """The ratio of successive terms in the tail that decays most slowly."""
        if self.tail_count < 2 or self.momentum == 0:
            return self.momentum
        return self.momentum / math.sqrt(self.averaging) if self.averaging else math.inf

    def horizon(self, dtype: DTypeLike) -> int:
        """After how many steps the terms of every tail are well below the rounding of ``dtype``."""
        negligible = math.log(float(jnp.finfo(dtype).eps) / 64)
        return math.ceil(negligible / math.log(max(self.slowest_ratio, 0.01)))

    def next_mark(
        self, dense_state: PyTree, latest: Mark, constants: Constants, decays: list[bool]
    ) -> tuple[Mark, Revision, jax.Array]:
        """The mark after one more step, the revision of earlier marks, and whether that is needed.

        ``decays`` says which leaves of the parameters the mask selects.
        """
        dtype = constants.log_momentum.dtype
        weights, shrinks = self.outlook(dense_state, constants, 1 + self.horizon(dtype))
        if shrinks is None:
            tails, shrink = _tails(weights, 0.0, constants), jnp.zeros((), dtype)
        else:
            tails, shrink = self._decayed_tails(weights, shrinks[1:], constants), shrinks[0]
        if self.mask is not None:
            selected, spared = np.array(decays, bool), _tails(weights, 0.0, constants)
            tails = tuple(jnp.where(selected, a, b) for a, b in zip(tails, spared))
            shrink = jnp.where(selected, shrink, 0)

        negates = shrink > 1
        is_needed, surprises = negates.any(), []
        for own, old, new, log_ratio in zip(weights, latest.tails, tails, constants.log_ratios()):
            foreseen = old - old * shrink
            surprise = (own[0] + new) * jnp.exp(log_ratio) - foreseen
            is_needed |= ~(abs(surprise) <= _ROUNDINGS * jnp.finfo(dtype).eps * abs(foreseen)).all()
            surprises.append(surprise)
        log = jnp.log1p(jnp.where(negates, shrink - 2, -shrink))
        log_shrink = latest.log_shrink and latest.log_shrink.plus(log)
        mark = Mark(next_step(latest.step), tails, log_shrink)
        return mark, Revision(tuple(surprises), negates), is_needed

    def _decayed_tails(
        self, weights: tuple[jax.Array, ...], shrinks: jax.Array, constants: Constants
    ) -> tuple[jax.Array, ...]:
        """The tails, cut off at the first step whose weight decay is too strong to forecast."""
        is_mild = abs(shrinks) <= 1 - max(self.slowest_ratio, 0.01) ** _MOST_SHRINK
        # An infinite logarithm makes that term zero, and all that follow it.
        return _tails(weights, jnp.where(is_mild, jnp.log1p(-shrinks), jnp.inf).cumsum(), constants)


def of_momentum(
    op: str,
    learning_rate: optax.ScalarOrSchedule | None,
    momentum: ArrayLike | None,
    nesterov: bool,
    decay: ArrayLike = 1.0,
) -> Forecast:
    """The forecast of SGD with momentum, or of RMSProp if ``learning_rate`` is None.

    RMSProp needs no learning rate here, because its momentum already includes it.
    """
    fading = 0.0 if momentum is None else _decay(op, "momentum", momentum)

    def outlook(state: PyTree, constants: Constants, steps: int) -> Outlook:
        dtype = constants.log_momentum.dtype
        if learning_rate is None:
            weights = jnp.ones(steps, dtype)
        else:
            weights = -_rates_ahead(learning_rate, state[-1], steps, dtype)
        return Outlook(() if momentum is None else (weights * (fading if nesterov else 1),))

    tail_count = 0 if momentum is None else 1
    forecast = Forecast(outlook, tail_count, fading, _decay(op, "decay", decay))
    return _checked(op, forecast, f"momentum must be below 1, got {fading}")


def of_adam(
    op: str,
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    eps_root: ArrayLike,
    nesterov: bool,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Mask = None,
) -> Forecast:
    """The forecast of Adam, or with ``weight_decay`` that of AdamW."""
    momentum, averaging = _decay(op, "b1", b1), _decay(op, "b2", b2)

    def outlook(state: PyTree, constants: Constants, steps: int) -> Outlook:
        dtype = constants.log_momentum.dtype
        rates = _rates_ahead(learning_rate, state[-1], steps, dtype)
        counts = state[0].count.astype(dtype) + jnp.arange(1, steps + 1, dtype=dtype)
        first_bias = -jnp.expm1((counts + 1 if nesterov else counts) * constants.log_momentum)
        second_bias = -jnp.expm1(counts * constants.log_averaging)
        plain = -rates * (momentum if nesterov else 1) / first_bias
        weights = plain, plain * jnp.sqrt(second_bias)
        if weight_decay is None:
            return Outlook(weights)
        return Outlook(weights, rates * _read_ahead(weight_decay, state[1], steps, dtype))

    small = _fixed(op, "eps", eps), _fixed(op, "eps_root", eps_root)
    forecast = Forecast(outlook, 2, momentum, averaging, *small, weight_decay is not None, mask)
    return _checked(op, forecast, f"b1 must be below sqrt(b2), got {momentum} and {averaging}")


def of_weights(
    op: str,
    count: jax.Array,
    weight: optax.ScalarOrSchedule,
    shrink: optax.ScalarOrSchedule | None,
    mask: Mask,
    *,
    momentum: float,
    averaging: float,
    adam_eps: float | None,
) -> Forecast:
    """The forecast of an optimizer whose step count, ``count``, is kept outside its state.

    A step multiplies a row by ``1 - shrink`` where ``mask`` says so, and adds ``weight`` times its
    momentum. With ``adam_eps``, it first divides that momentum by ``sqrt(nu) + adam_eps``.
    """
    tail_count = 2 if adam_eps is not None else 1 if momentum else 0

    def outlook(state: PyTree, constants: Constants, steps: int) -> Outlook:
        dtype = constants.log_momentum.dtype
        weights = (_rates_ahead(weight, count, steps, dtype),) * tail_count
        return Outlook(
            weights, None if shrink is None else _read_ahead(shrink, count, steps, dtype)
        )

    forecast = Forecast(
        outlook, tail_count, momentum, averaging, adam_eps or 0.0, 0.0, shrink is not None, mask
    )
    limit = "1" if adam_eps is None else f"the square root of {averaging}"
    return _checked(op, forecast, f"the momentum must be below {limit}, got {momentum}")


def _tails(
    weights: tuple[jax.Array, ...], log_shrunk: jax.Array | float, constants: Constants
) -> tuple[jax.Array, ...]:
    """The tails as they will be after the first of the coming steps.

    Each term is divided by the weight decay up to its step. `missed_steps` later multiplies the
    whole tail by the total weight decay, of which only the part after that step applies to the
    term.
    """
    return tuple(
        (own[1:] * jnp.exp(jnp.arange(1, own.size, dtype=own.dtype) * log_ratio - log_shrunk)).sum()
        for own, log_ratio in zip(weights, constants.log_ratios())
    )


def _rates_ahead(
    learning_rate: optax.ScalarOrSchedule, own_state: PyTree, steps: int, dtype: DTypeLike
) -> jax.Array:
    """The learning rates of the coming steps, clipped to 4 to 16 times the first of them.

    The bound is a power of 4, so it rarely changes. Each change may force a revision of all marks.
    """
    rates = _read_ahead(learning_rate, own_state, steps, dtype)
    if not callable(learning_rate):
        return rates
    most = jnp.exp2(2 * jnp.floor(jnp.log2(abs(rates[0])) / 2) + 4)
    return jnp.clip(rates, -most, most)


def _read_ahead(
    schedule: optax.ScalarOrSchedule, own_state: PyTree, steps: int, dtype: DTypeLike
) -> jax.Array:
    """The values of a number or a schedule, whose count is in ``own_state``, at the next steps."""
    if not callable(schedule):
        return jnp.full(steps, schedule, dtype)
    (count,) = jax.tree.leaves(own_state)
    ahead = jnp.minimum(jnp.arange(steps, dtype=count.dtype), jnp.iinfo(count.dtype).max - count)
    values = jax.vmap(lambda count: jnp.asarray(schedule(count), dtype))(count + ahead)
    # A schedule need not be defined past the end of the run.
    return jnp.where(jnp.isfinite(values), values, 0)


def _fixed(op: str, name: str, value: ArrayLike) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: with catch_up=True, {name} must be a fixed number, because the steps that a "
            "row missed all use it; got a traced value. Under optax.inject_hyperparams, list it "
            "in static_args, along with every other number except learning_rate and weight_decay."
        )
    return float(value)  # type: ignore[arg-type]


def _decay(op: str, name: str, value: ArrayLike) -> float:
    if not 0 <= (decay := _fixed(op, name, value)) <= 1:
        raise ValueError(f"{op}: with catch_up=True, {name} must be from 0 to 1, got {decay}")
    return decay


def _checked(op: str, forecast: Forecast, requirement: str) -> Forecast:
    if forecast.slowest_ratio >= 1 or forecast.horizon("float32") > _LONGEST_HORIZON:
        raise ValueError(
            f"{op}: with catch_up=True, the steps of a row without a gradient must die away within "
            f"{_LONGEST_HORIZON:,} steps. So {requirement}."
        )
    return forecast
