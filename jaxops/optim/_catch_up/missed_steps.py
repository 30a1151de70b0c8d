"""The steps that a dense optimizer takes on a row with no gradient, all at once.

Over ``k`` such steps each moment fades by ``decay**k``, and the row moves by its momentum times a
weighted sum of the ``k`` rates. The weights fall geometrically, so that sum is the difference of
two *tails*: the sum over all later steps as seen when the row was last current, less the same as
seen now, faded by ``k`` steps. A row stores the first, the second is shared, and nothing loops.

Adam divides step ``j`` by ``a_j * sqrt(v) + eps``, which no one sum can express. It has a second
tail, whose terms are divided by ``a_j``. Their ratio is the mean ``a_j`` that makes the result
exact when ``eps`` is much smaller than ``sqrt(v)``, and when it is much larger. In between, an
estimate of how much ``a_j`` varies removes most of the error.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.rows import per_row
from jaxops._jax.pytrees import PyTree, SameTree, TreeDef
from jaxops.optim._lagging import CatchUpState, Constants, Mark
from jaxops.optim._lazy.step_counts import step_counts

# A revised row's weight decay is rounded up to this logarithm, because its tails are divided by it.
_LEAST_LOG_SHRINK = -40.0
_TOP_BIT = -(2**31)


class Revision(NamedTuple):
    """What the last step did to the rows that missed it, beyond what their marks foresaw.

    Attributes:
        surprises: For each tail, what to add for a row that was current just before that step.
        negates: Whether weight decay changed the sign of the parameter.
    """

    surprises: tuple[jax.Array, ...]
    negates: jax.Array


def rounding_counts(state: CatchUpState) -> tuple[jax.Array, ...]:
    """What stochastic rounding draws its random bits from."""
    return step_counts(state.inner_state) or (state.latest.step,)


def marks_by_leaf(row_marks: Mark, latest: Mark) -> list[tuple[Mark, Mark]]:
    """For each leaf of the parameters, the marks of its rows and the latest mark."""
    fields: TreeDef = jax.tree.structure(latest)
    vectors = zip(*map(jax.tree.leaves, fields.flatten_up_to(row_marks)))
    return [(fields.unflatten(own), _of_leaf(latest, i)) for i, own in enumerate(vectors)]


def stamped(row_marks: Mark, latest: Mark) -> Mark:
    """Marks that say that every row is current."""
    marks = [
        jax.tree.map(jnp.full_like, then, now) for then, now in marks_by_leaf(row_marks, latest)
    ]
    return _mark_of_trees(marks, row_marks, latest)


def revised_marks(state: CatchUpState, revision: Revision) -> Mark:
    """The marks of the rows, had they foreseen the last step, and what is now to follow it."""
    marks = [
        _revised_mark(then, now, _of_leaf(revision, i), state.constants)
        for i, (then, now) in enumerate(marks_by_leaf(state.row_marks, state.latest))
    ]
    return _mark_of_trees(marks, state.row_marks, state.latest)


def take_missed_steps(
    state: CatchUpState, params: list[PyTree]
) -> tuple[list[jax.Array | None], PyTree]:
    """How far each leaf moves on its way to the latest step, if at all, and the dense state there.

    This is written for whole arrays, and is row-local. Only weight decay needs the ``params``.
    """
    tree: TreeDef = jax.tree.structure(state.row_marks.step)
    pairs, constants = marks_by_leaf(state.row_marks, state.latest), state.constants
    lags = [_lag(then, now).astype(constants.log_momentum.dtype) for then, now in pairs]
    # What is left of each row's momentum, and of its other moments.
    momentum_left = [jnp.exp(lag * constants.log_momentum) for lag in lags]
    average_left = [jnp.exp(lag * constants.log_averaging) for lag in lags]

    def faded(moments: PyTree, left: list[jax.Array]) -> PyTree:
        leaves = jax.tree.leaves(moments)
        return tree.unflatten(_times(x, factor).astype(x.dtype) for x, factor in zip(leaves, left))

    moves: list[jax.Array | None] = [None] * len(pairs)
    parts = []
    for part in state.inner_state:
        if isinstance(part, optax.ScaleByAdamState):
            adam_move = partial(_adam_move, constants, jnp.asarray(part.count))
            mu, nu = jax.tree.leaves(part.mu), jax.tree.leaves(part.nu)
            moves = list(map(adam_move, pairs, momentum_left, params, mu, nu))
            part = part._replace(mu=faded(part.mu, momentum_left), nu=faded(part.nu, average_left))
        elif isinstance(part, optax.TraceState):
            moves = [
                _times(trace, then.tails[0] - left * now.tails[0])
                for (then, now), left, trace in zip(pairs, momentum_left, jax.tree.leaves(part))
            ]
            part = part._replace(trace=faded(part.trace, momentum_left))
        elif averages := moment_names(part):  # RMSProp's
            part = part._replace(**{x: faded(getattr(part, x), average_left) for x in averages})
        parts.append(part)
    return moves, tuple(parts)


def moment_names(part: PyTree) -> list[str]:
    """Which fields of the state of one link of the dense optimizer's chain have rows."""
    return [name for name in ("mu", "nu", "trace") if name in part._fields]


def moved(x: jax.Array, move: jax.Array | None) -> jax.Array:
    """``x + move``, rounded once to the dtype of ``x``."""
    if move is None:
        return x
    dtype = jnp.result_type(x)
    wide = accumulator_dtype(dtype)
    return (jnp.asarray(x, wide) + move.astype(wide)).astype(dtype)


def _revised_mark(then: Mark, now: Mark, revision: Revision, constants: Constants) -> Mark:
    lag = _lag(then, now)
    missed_before = (lag - 1).astype(constants.log_momentum.dtype)
    logs = [missed_before * ratio for ratio in constants.log_ratios()]
    tails, surprises = then.tails, revision.surprises
    if then.log_shrink is not None and now.log_shrink is not None:
        high = jnp.minimum(then.log_shrink.high, now.log_shrink.high - _LEAST_LOG_SHRINK)
        raised = then.log_shrink._replace(high=high)
        tails = tuple(x * jnp.exp(high - then.log_shrink.high) for x in tails)
        logs = [x - now.log_shrink.since(raised) for x in logs]
        step = jnp.where(revision.negates & (lag != 0), then.step + _TOP_BIT, then.step)
        then = Mark(step, then.tails, raised)
        surprises = tuple(jnp.where(_is_negated(then, now), -x, x) for x in surprises)
    terms = zip(tails, logs, surprises)
    tails = tuple(jnp.where(lag == 0, x, x + jnp.exp(log) * more) for x, log, more in terms)
    return then._replace(tails=tails)


def _adam_move(
    constants: Constants,
    count: jax.Array,
    marks: tuple[Mark, Mark],
    momentum_left: jax.Array,
    param: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
) -> jax.Array:
    then, now = marks
    lag = _lag(then, now)
    lefts = momentum_left, jnp.exp(lag.astype(momentum_left.dtype) * constants.log_ratios()[1])
    tails, change = then.tails, None
    if then.log_shrink is not None and now.log_shrink is not None:
        log_shrink, is_negated = now.log_shrink.since(then.log_shrink), _is_negated(then, now)
        shrink = jnp.exp(log_shrink)
        tails = tuple(x * jnp.where(is_negated, -shrink, shrink) for x in tails)
        change = jnp.where(is_negated, -shrink - 1, jnp.expm1(log_shrink))
    plain, divided = (old - left * new for old, left, new in zip(tails, lefts, now.tails))
    move = _over_root(constants, mu, nu, plain, divided, _spread(constants, count - lag, lag))
    return move if change is None else move + _times(param, change).astype(move.dtype)


def _over_root(
    constants: Constants,
    mu: jax.Array,
    nu: jax.Array,
    plain: jax.Array,
    divided: jax.Array,
    spread: jax.Array,
) -> jax.Array:
    """The sum of Adam's missed steps, from the sums of their weights, plain and over ``a_j``."""
    has_mean = (plain != 0) & (divided != 0)
    mean = jnp.where(has_mean, plain, 1) / jnp.where(has_mean, divided, 1)
    square = _times(nu, mean * mean)
    inside, outside = (
        x.astype(square.dtype) for x in (constants.inside_root, constants.outside_root)
    )
    divisor = jnp.sqrt(square + inside) + outside
    eps = jnp.sqrt(inside) + outside
    # The two sums differ in sign only if the rate changed its own. Each is right at one extreme,
    # and the share of `eps` in the divisor goes between them. All is over one denominator, because
    # a division costs a kernel as much as all the rest.
    without_eps = jnp.where(mean < 0, -plain, plain)
    shift = per_row((plain - without_eps).astype(square.dtype), square.ndim) * eps
    numerator = _times(divisor, without_eps) + shift
    denominator = divisor * divisor + _times(divisor - eps, spread * eps.astype(spread.dtype))
    least = jnp.finfo(square.dtype).tiny
    return mu.astype(square.dtype) * (numerator / jnp.maximum(denominator, least))


def _spread(constants: Constants, first: jax.Array, lag: jax.Array) -> jax.Array:
    """About the variance of ``log(a_j)`` over the ``lag`` steps that follow step ``first``.

    That is the variance of ``j``, times the square of the slope of ``log(a_j)`` at the mean ``j``.
    Both moments are right when the weights of the steps hardly fall, and when they die away.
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


def _of_leaf(tree: SameTree, index: int) -> SameTree:
    """With a mask for weight decay, the numbers that differ by leaf are vectors."""
    return jax.tree.map(lambda x: x[index] if x.ndim else x, tree)


def _times(x: jax.Array, factors: jax.Array) -> jax.Array:
    """Each row times its factor, in float32 or wider."""
    wide = accumulator_dtype(jnp.result_type(x))
    return jnp.asarray(x, wide) * per_row(factors.astype(wide), jnp.ndim(x))


def _mark_of_trees(marks: Iterable[Mark], row_marks: Mark, latest: Mark) -> Mark:
    """The marks of the leaves, in the form of ``row_marks``."""
    by_leaf = [jax.tree.leaves(mark) for mark in marks]
    vectors = (mark[i] for i in range(len(jax.tree.leaves(latest))) for mark in by_leaf)
    return jax.tree.unflatten(jax.tree.structure(row_marks), vectors)
