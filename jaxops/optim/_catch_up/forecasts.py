"""Reading an optimizer's schedules ahead, for the tails that `missed_steps` describes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.pytrees import PyTree
from jaxops.optim._catch_up.missed_steps import Constants, Mark
from jaxops.optim._log_sums import LEAST_LOG

Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree] | None

# The most steps that a tail may take to fall below rounding: enough for a momentum of 0.9999.
_LONGEST_HORIZON = 2**19
# The most that weight decay may take in a step, as a share of what the fading of a tail takes.
_MOST_SHRINK = 0.5


class Outlook(NamedTuple):
    """The next steps, as a row without a gradient would feel them.

    Attributes:
        weights: For each tail, what each step adds to it, before any fading.
        shrinks: With weight decay, the fraction of the parameter that each step takes away.
    """

    weights: tuple[jax.Array, ...]
    shrinks: jax.Array | None = None


@dataclass(frozen=True)
class Forecast:
    """What an optimizer will do to a row that gets no gradient.

    Attributes:
        outlook: From the dense state, the constants and a number of steps, to their `Outlook`.
        tail_count: How many tails it has.
        momentum: The decay of what moves the row.
        averaging: The decay of the other moments.
        eps: Adam's ``eps``.
        eps_root: Adam's ``eps_root``.
        decays: Whether it has weight decay.
        mask: Which leaves that applies to, as for ``optax.adamw``.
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
        """The ratio by which the terms of the longest tail fall."""
        if self.tail_count < 2 or self.momentum == 0:
            return self.momentum
        return self.momentum / math.sqrt(self.averaging) if self.averaging else math.inf

    def horizon(self, dtype: DTypeLike) -> int:
        """After how many steps the terms of every tail are well below the rounding of ``dtype``."""
        negligible = math.log(float(jnp.finfo(dtype).eps) / 64)
        return math.ceil(negligible / math.log(max(self.slowest_ratio, 0.01)))

    def next_mark(
        self, dense_state: PyTree, latest: Mark, constants: Constants, decays: list[bool]
    ) -> tuple[Mark, tuple[jax.Array, ...]]:
        """The mark after one more step, and the tails that this implies for ``latest``.

        ``decays`` says which leaves of the parameters the mask selects.
        """
        steps = 1 + self.horizon(constants.log_momentum.dtype)
        weights, shrinks = self.outlook(dense_state, constants, steps)
        if shrinks is None:
            logs = jnp.zeros(steps, constants.log_momentum.dtype)
        else:
            logs = jnp.log1p(-shrinks)
        sums = _tails(weights, logs, constants), logs[0]
        if self.mask is not None:
            spared = _tails(weights, jnp.zeros_like(logs), constants), 0.0
            sums = jax.tree.map(lambda a, b: jnp.where(np.array(decays, bool), a, b), sums, spared)
        (before, after), log = sums
        log_shrink = latest.log_shrink and latest.log_shrink.plus(log)
        return Mark(latest.step + 1, after, log_shrink), before


def of_momentum(
    op: str,
    learning_rate: optax.ScalarOrSchedule | None,
    momentum: ArrayLike | None,
    nesterov: bool,
    decay: ArrayLike = 1.0,
) -> Forecast:
    """The forecast of SGD, or without a rate that of RMSProp, whose momentum includes its rate."""
    fading = 0.0 if momentum is None else _decay(op, "momentum", momentum)

    def outlook(state: PyTree, constants: Constants, steps: int) -> Outlook:
        dtype = constants.log_momentum.dtype
        if learning_rate is None:
            weights = jnp.ones(steps, dtype)
        else:
            weights = -_read_ahead(learning_rate, state[-1], steps, dtype)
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
        rates = _read_ahead(learning_rate, state[-1], steps, dtype)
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
    _checked(op, forecast, f"b1 must be below sqrt(b2), got {momentum} and {averaging}")
    if isinstance(learning_rate, Real) and isinstance(weight_decay, Real):
        most = 1 - max(forecast.slowest_ratio, 0.01) ** _MOST_SHRINK
        if (shrink := float(learning_rate) * float(weight_decay)) > most:
            raise ValueError(
                f"{op}: with catch_up=True, learning_rate * weight_decay must be at most "
                f"{most:.2g} for this b1 and b2, got {shrink:.2g}"
            )
    return forecast


def _tails(
    weights: tuple[jax.Array, ...], log_shrinks: jax.Array, constants: Constants
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    """The tails before the first of the coming steps, and after it.

    Each term is divided by the shrinking that precedes it, because that does not apply to it.
    """
    distances = jnp.arange(1, log_shrinks.size, dtype=log_shrinks.dtype)
    shrunk = jnp.cumsum(log_shrinks[1:])
    before, after = [], []
    for own, log_ratio in zip(weights, constants.log_ratios()):
        exponents = distances * log_ratio - shrunk
        # Decay that undoes the fading leaves no tail to take a difference of.
        dies_away = exponents[-1] <= (1 - _MOST_SHRINK) * distances[-1] * log_ratio
        after.append(jnp.where(dies_away, (own[1:] * jnp.exp(exponents)).sum(), jnp.nan))
        before.append((own[0] + after[-1]) * jnp.exp(log_ratio - log_shrinks[0]))
    return tuple(before), tuple(after)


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
            "row missed all use it; got a traced one. Under optax.inject_hyperparams, name it in "
            "static_args, with every other number but learning_rate and weight_decay."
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
