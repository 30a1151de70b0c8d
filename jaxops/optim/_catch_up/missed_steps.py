"""The steps that a dense optimizer takes on a row with no gradient, all at once.

Over ``k`` such steps each moment fades by ``decay**k``, and the row moves by its momentum times a
weighted sum of the ``k`` rates. The weights fall geometrically, so that sum is the difference of
two *tails*: the sum over all later steps as seen when the row was last current, less the same as
seen now, faded by ``k`` steps. A row stores the first, the second is shared, and nothing loops.

Adam divides step ``j`` by ``a_j * sqrt(v) + eps``, which no one sum can express. It has a second
tail, whose terms are divided by ``a_j``. Their ratio is the mean ``a_j`` that makes the result
exact when ``eps`` is much smaller than ``sqrt(v)``, and when it is much larger.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops._base.dtypes import accumulator_dtype
from jaxops._base.pytrees import PyTree, TreeDef
from jaxops._base.rows import per_row
from jaxops.optim._log_sums import LogSum


class Mark(NamedTuple):
    """Where the optimizer stood at some step.

    Attributes:
        step: The number of that step. Only differences count, so it may wrap around.
        tails: None for plain RMSProp, one with momentum, and two for Adam.
        log_shrink: With weight decay, the logarithm of what it has multiplied a parameter by.
    """

    step: jax.Array
    tails: tuple[jax.Array, ...]
    log_shrink: LogSum | None


class Constants(NamedTuple):
    """What `catch_up` must know of the optimizer, which it is not given.

    Attributes:
        log_momentum: The logarithm of the decay of what moves a row: ``b1``, or ``momentum``.
        log_averaging: That of the decay of the other moments: ``b2``, or RMSProp's ``decay``.
        outside_root: Adam's ``eps``.
        inside_root: Adam's ``eps_root``.
    """

    log_momentum: jax.Array
    log_averaging: jax.Array
    outside_root: jax.Array
    inside_root: jax.Array

    def log_ratios(self) -> tuple[jax.Array, jax.Array]:
        """For each tail there may be, the logarithm of the ratio by which its terms fall."""
        return self.log_momentum, self.log_momentum - self.log_averaging / 2


class CatchUpState(NamedTuple):
    """The state of an optimizer with ``catch_up=True``.

    Attributes:
        inner_state: The state of the dense optimizer, with each row as it was at its mark.
        row_marks: When each row was last current. In place of each array it has a tree like the
            parameters, of vectors with an entry for each row.
        latest: The mark of the last step. With a mask for weight decay, its sums are vectors with
            an entry for each leaf of the parameters.
        constants: The optimizer's constants.
    """

    inner_state: PyTree
    row_marks: Mark
    latest: Mark
    constants: Constants


def marks_by_leaf(row_marks: Mark, latest: Mark) -> list[tuple[Mark, Mark]]:
    """For each leaf of the parameters, the marks of its rows and the latest mark."""
    fields: TreeDef = jax.tree.structure(latest)
    vectors = zip(*map(jax.tree.leaves, fields.flatten_up_to(row_marks)))
    return [
        (fields.unflatten(own), jax.tree.map(lambda x, i=i: x[i] if x.ndim else x, latest))
        for i, own in enumerate(vectors)
    ]


def stamped(row_marks: Mark, latest: Mark) -> Mark:
    """Marks that say that every row is current."""
    marks = [
        jax.tree.map(jnp.full_like, then, now) for then, now in marks_by_leaf(row_marks, latest)
    ]
    return _mark_of_trees(marks, row_marks, latest)


def with_revised_tails(state: CatchUpState, tails: tuple[jax.Array, ...]) -> Mark:
    """The marks of the rows, had they foreseen that the latest tails would be ``tails``."""
    revised = marks_by_leaf(state.row_marks, state.latest._replace(tails=tails))
    marks = []
    for (then, old), (_, new) in zip(marks_by_leaf(state.row_marks, state.latest), revised):
        lag, log_shrink = _lag(then, old, state.constants), _log_shrink(then, old)
        terms = zip(then.tails, old.tails, new.tails, state.constants.log_ratios())
        own = [tail + jnp.exp(lag * ratio - log_shrink) * (b - a) for tail, a, b, ratio in terms]
        marks.append(then._replace(tails=tuple(own)))
    return _mark_of_trees(marks, state.row_marks, state.latest)


def take_missed_steps(
    state: CatchUpState, params: list[PyTree]
) -> tuple[list[jax.Array | None], PyTree]:
    """How far each leaf moves on its way to the latest step, if at all, and the dense state there.

    This is written for whole arrays, and is row-local. Only weight decay needs the ``params``.
    """
    tree: TreeDef = jax.tree.structure(state.row_marks.step)
    pairs, constants = marks_by_leaf(state.row_marks, state.latest), state.constants
    lags = [_lag(then, now, constants) for then, now in pairs]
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
            adam_move = partial(_adam_move, constants)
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


def _adam_move(
    constants: Constants,
    marks: tuple[Mark, Mark],
    momentum_left: jax.Array,
    param: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
) -> jax.Array:
    then, now = marks
    lefts = momentum_left, jnp.exp(_lag(then, now, constants) * constants.log_ratios()[1])
    shrink = None if now.log_shrink is None else jnp.expm1(_log_shrink(then, now))
    plain, divided = (
        (old if shrink is None else old + old * shrink) - left * new
        for old, left, new in zip(then.tails, lefts, now.tails)
    )
    has_mean = (plain != 0) & (divided != 0)
    mean = jnp.where(has_mean, plain, 1) / jnp.where(has_mean, divided, 1)
    square = _times(nu, mean * mean)
    inside, outside = (
        x.astype(square.dtype) for x in (constants.inside_root, constants.outside_root)
    )
    move = _times(mu, plain).astype(square.dtype) / (jnp.sqrt(square + inside) + outside)
    return move if shrink is None else move + _times(param, shrink).astype(move.dtype)


def _lag(then: Mark, now: Mark, constants: Constants) -> jax.Array:
    """How many steps each row has missed. They are counted as integers, so none is rounded away."""
    return (now.step - then.step).astype(constants.log_momentum.dtype)


def _log_shrink(then: Mark, now: Mark) -> jax.Array | float:
    if now.log_shrink is None or then.log_shrink is None:
        return 0.0
    return now.log_shrink.since(then.log_shrink)


def _times(x: jax.Array, factors: jax.Array) -> jax.Array:
    """Each row times its factor, in float32 or wider."""
    wide = accumulator_dtype(jnp.result_type(x))
    return jnp.asarray(x, wide) * per_row(factors.astype(wide), jnp.ndim(x))


def _mark_of_trees(marks: Iterable[Mark], row_marks: Mark, latest: Mark) -> Mark:
    """The marks of the leaves, in the form of ``row_marks``."""
    by_leaf = [jax.tree.leaves(mark) for mark in marks]
    vectors = (mark[i] for i in range(len(jax.tree.leaves(latest))) for mark in by_leaf)
    return jax.tree.unflatten(jax.tree.structure(row_marks), vectors)
