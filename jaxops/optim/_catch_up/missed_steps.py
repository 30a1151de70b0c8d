"""A closed form for the steps that a dense optimizer takes on a row that has no gradient.

Over ``k`` such steps each moment is multiplied by ``decay**k``, and the row moves by its momentum
times a weighted sum of the ``k`` learning rates. The weights fall geometrically. A *tail* is the
same sum taken over all later steps, so the sum over the ``k`` steps is
``tail_then - decay**k * tail_now``. Each row stores ``tail_then`` from when it was last current,
and all rows share ``tail_now``, so no loop over the steps is needed.

Adam divides step ``j`` by ``a_j * sqrt(v) + eps``, where ``a_j`` combines the decay of ``v`` with
its bias correction. No single sum can express that, so Adam has a second tail, whose terms are
divided by ``a_j``. The ratio of the two sums is a mean of ``a_j`` that makes the result exact when
``eps`` is much smaller than ``sqrt(v)``, and also when it is much larger. In between, an estimate
of the variance of ``log(a_j)`` removes most of the error.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import per_row
from jaxops.optim._lagging import CURRENT, JUST_STEPPED, Constants, Mark
from jaxops.optim._lagging import CatchUpState as CatchUpState  # Pickles of format 2 look here.

# When a mark is revised, the logarithm of the row's weight decay since that mark is clamped to at
# least this, because the tails are divided by that decay and would overflow.
_LEAST_LOG_SHRINK = -40.0
_TOP_BIT = -(2**31)


class Revision(NamedTuple):
    """How the last step differed from the forecast that is built into the marks' tails.

    Attributes:
        surprises: For each tail, the correction to add for a row that was current just before that
            step.
        negates: Whether weight decay changed the sign of the parameter.
    """

    surprises: tuple[jax.Array, ...]
    negates: jax.Array


class Rows(NamedTuple):
    """Some rows of one parameter, with their part of the state.

    Attributes:
        param: The rows themselves, or None if they are not needed.
        momentum: The moment that moves the rows, if there is one: Adam's ``mu``, or optax's
            ``trace``.
        averages: The other moments, such as Adam's ``nu``.
        mark: When each row was last current.
    """

    param: jax.Array | None
    momentum: jax.Array | None
    averages: tuple[jax.Array, ...]
    mark: Mark


class Clock(NamedTuple):
    """The optimizer's position at the latest step, which is the same for all rows.

    Attributes:
        now: The latest mark.
        constants: The optimizer's constants.
        adam_count: Adam's step count, or None for another optimizer.
    """

    now: Mark
    constants: Constants
    adam_count: jax.Array | None


def take_missed_steps(rows: Rows, clock: Clock) -> tuple[jax.Array | None, Rows]:
    """The total move of each row over its missed steps, or None, and the decayed moments."""
    now, constants, adam_count = clock
    then = _choose(rows.mark.step == CURRENT, now, rows.mark)
    missed = _lag(then, now)
    lag = missed.astype(constants.log_momentum.dtype)
    average_left = jnp.exp(lag * constants.log_averaging)
    faded = rows._replace(averages=tuple(_times(x, average_left) for x in rows.averages))
    tails, decay = _after_weight_decay(then, now, rows.param)
    if rows.momentum is None:
        return decay, faded
    fadings = [jnp.exp(lag * ratio) for ratio in constants.log_ratios()[: len(tails)]]
    sums = [old - fading * new for old, fading, new in zip(tails, fadings, now.tails)]
    if adam_count is None:
        move = _times(rows.momentum, sums[0])
    else:
        variance = _log_variance(constants, adam_count - missed, missed)
        weight_sum, scaled_weight_sum = sums
        move = _missed_adam_steps(
            constants, rows.momentum, rows.averages[0], weight_sum, scaled_weight_sum, variance
        )
    move = move if decay is None else move + decay.astype(move.dtype)
    return move, faded._replace(momentum=_times(rows.momentum, fadings[0]))


def resumed(rows: Rows, scalars: tuple[Clock, jax.Array]) -> Rows:
    """Bring the rows up to the latest step. ``scalars[1]`` is the step to put in their marks."""
    clock, step = scalars
    move, rows = take_missed_steps(rows, clock)
    param = None if rows.param is None else moved(_wide(rows.param), move)
    return rows._replace(
        param=param, mark=stamped(rows.mark, clock.now._replace(step=step), CURRENT)
    )


def stamped(old: Mark, now: Mark, if_current: int) -> Mark:
    """Set each row's mark to ``now``, but use the step ``if_current`` where it was `CURRENT`."""
    mark = jax.tree.map(jnp.full_like, old, now)
    return mark._replace(step=jnp.where(old.step == CURRENT, if_current, mark.step))


def next_step(step: jax.Array) -> jax.Array:
    """``step + 1``, set back by 2**30 if it would collide with `CURRENT` or `JUST_STEPPED`.

    `revised` then sets the marks of all rows back by the same amount.
    """
    return step + 1 - jnp.where(_is_reserved(step + 1), 2**30, 0)


def _is_reserved(step: jax.Array) -> jax.Array:
    return (step | _TOP_BIT) >= JUST_STEPPED


def revised(marks: Mark, scalars: tuple[Mark, Mark, Revision, Constants]) -> Mark:
    """Correct the marks of some rows, as if they had used the true last step and the new forecast.

    The first two scalars are the optimizer's marks before and after that step.
    """
    before, now, revision, constants = scalars
    # `next_step` may have set the steps back. That is applied to the rows last, because XLA would
    # copy the new steps of all rows if the new tails were computed from them.
    following = now._replace(step=before.step + 1)
    has_stepped = (marks.step == JUST_STEPPED) | (marks.step == now.step)
    then = _choose(has_stepped, following, _choose(marks.step == CURRENT, before, marks))
    mark = _revised_mark(then, following, revision, constants)
    step = mark.step + (now.step - following.step)
    # Avoid the reserved values. At so large a lag, two more missed steps make no difference.
    return mark._replace(step=jnp.where(_is_reserved(step), step - 2, step))


def moved(x: jax.Array, move: jax.Array | None) -> jax.Array:
    """``x + move``, rounded once to the dtype of ``x``."""
    if move is None:
        return x
    return (_wide(x) + move.astype(_wide(x).dtype)).astype(x.dtype)


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(accumulator_dtype(x.dtype))


def _choose(is_first: jax.Array, first: Mark, second: Mark) -> Mark:
    return jax.tree.map(partial(jnp.where, is_first), first, second)


def _revised_mark(then: Mark, now: Mark, revision: Revision, constants: Constants) -> Mark:
    lag = _lag(then, now)
    missed_before = (lag - 1).astype(constants.log_momentum.dtype)
    logs = [missed_before * ratio for ratio in constants.log_ratios()]
    tails, surprises = then.tails, revision.surprises
    if then.log_shrink is not None and now.log_shrink is not None:
        high = jnp.minimum(then.log_shrink.high, now.log_shrink.high - _LEAST_LOG_SHRINK)
        raised = then.log_shrink._replace(high=high)
        # The `where` gives each tail its own `exp`. XLA would store a shared one for every row.
        tails = tuple(x * jnp.exp(jnp.where(x == 0, 0, high - then.log_shrink.high)) for x in tails)
        logs = [x - now.log_shrink.since(raised) for x in logs]
        step = jnp.where(revision.negates & (lag != 0), then.step + _TOP_BIT, then.step)
        then = Mark(step, then.tails, raised)
        surprises = tuple(jnp.where(_is_negated(then, now), -x, x) for x in surprises)
    terms = zip(tails, logs, surprises)
    tails = tuple(jnp.where(lag == 0, x, x + jnp.exp(log) * more) for x, log, more in terms)
    return then._replace(tails=tails)


def _after_weight_decay(
    then: Mark, now: Mark, param: jax.Array | None
) -> tuple[tuple[jax.Array, ...], jax.Array | None]:
    """The tails of ``then``, scaled by the weight decay since, and that decay of ``param``."""
    if then.log_shrink is None or now.log_shrink is None:
        return then.tails, None
    log_shrink, is_negated = now.log_shrink.since(then.log_shrink), _is_negated(then, now)
    shrink = jnp.exp(log_shrink)
    tails = tuple(x * jnp.where(is_negated, -shrink, shrink) for x in then.tails)
    change = jnp.where(is_negated, -shrink - 1, jnp.expm1(log_shrink))
    return tails, None if param is None else _times(param, change)


def _missed_adam_steps(
    constants: Constants,
    mu: jax.Array,
    nu: jax.Array,
    weight_sum: jax.Array,
    scaled_weight_sum: jax.Array,
    log_variance: jax.Array,
) -> jax.Array:
    """Approximate ``sum(w_j * mu / (a_j * sqrt(nu) + eps))`` over the missed steps ``j``.

    ``weight_sum`` is ``sum(w_j)``, ``scaled_weight_sum`` is ``sum(w_j / a_j)``, and
    ``log_variance`` is the variance of ``log(a_j)``.
    """
    has_mean = (weight_sum != 0) & (scaled_weight_sum != 0)
    mean = jnp.where(has_mean, weight_sum, 1) / jnp.where(has_mean, scaled_weight_sum, 1)
    square = _times(nu, mean * mean)
    inside, outside = (
        x.astype(square.dtype) for x in (constants.inside_root, constants.outside_root)
    )
    divisor = jnp.sqrt(square + inside) + outside
    eps = jnp.sqrt(inside) + outside
    # The two sums differ in sign only if the learning rate changed sign. The sign of `weight_sum`
    # is right when `eps` dominates the divisor, and that of `scaled_weight_sum` when `eps` is
    # negligible, so the share of `eps` in the divisor interpolates between them. Everything is put
    # over one denominator, because a division costs a kernel as much as all the other arithmetic.
    without_eps = jnp.where(mean < 0, -weight_sum, weight_sum)
    shift = per_row((weight_sum - without_eps).astype(square.dtype), square.ndim) * eps
    numerator = _times(divisor, without_eps) + shift
    denominator = divisor * divisor + _times(
        divisor - eps, log_variance * eps.astype(log_variance.dtype)
    )
    least = jnp.finfo(square.dtype).tiny
    return mu.astype(square.dtype) * (numerator / jnp.maximum(denominator, least))


def _log_variance(constants: Constants, first: jax.Array, lag: jax.Array) -> jax.Array:
    """Estimate the variance of ``log(a_j)`` over the ``lag`` steps that follow step ``first``.

    The estimate is the variance of ``j``, times the square of the slope of ``log(a_j)`` at the mean
    ``j``. The mean and the variance of ``j`` are exact in both limits: when the weights of the
    steps are nearly constant, and when they decay to zero within the lag.
    """
    first, lag = (jnp.maximum(x, 0).astype(constants.log_momentum.dtype) for x in (first, lag))
    fall = lag * (constants.log_momentum - constants.log_averaging / 4)
    mean = 0.5 + lag / jnp.sqrt(4 + fall * fall)
    variance = jnp.maximum(lag * lag - 1, 0) / (12 + fall * fall)
    slope = constants.log_averaging / (2 * jnp.expm1((first + mean) * constants.log_averaging))
    return variance * slope * slope


def _lag(then: Mark, now: Mark) -> jax.Array:
    """How many steps each row has missed. They are counted as integers, so none is rounded away."""
    lag = now.step - then.step
    return lag if now.log_shrink is None else jnp.where(lag < 0, lag + _TOP_BIT, lag)


def _is_negated(then: Mark, now: Mark) -> jax.Array:
    """Whether weight decay has multiplied each row by a negative number since its mark."""
    return now.step - then.step < 0


def _times(x: jax.Array, factors: jax.Array) -> jax.Array:
    """Each row times its factor, in float32 or wider."""
    wide = accumulator_dtype(jnp.result_type(x))
    return jnp.asarray(x, wide) * per_row(factors.astype(wide), jnp.ndim(x))
