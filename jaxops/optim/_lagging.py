"""The state of an optimizer with ``catch_up=True``, whose rows may lag behind the latest step.

A row's *lag* is the number of steps that it has missed, and the row is *current* if its lag is
zero. Its *mark* records the optimizer's position when the row was last current. A *tail* is a sum
of the learning rates of later steps, each weighted by how much of the momentum is left by then.
From the tails of two marks, the total movement between them follows in closed form.
"""

from typing import NamedTuple

import jax

from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.optim._log_sums import LogSum
from jaxops.optim._trees import states_within

# If every row of a parameter has this value as its `Mark.step`, then none of them lags. A parameter
# with dense gradients keeps this value, so its marks need not be rewritten at each step.
CURRENT = -1
# Within an update, this replaces `CURRENT` in the rows that have just taken a sparse step.
JUST_STEPPED = -2


class Mark(NamedTuple):
    """The optimizer's position at some step, from which later missed steps can be computed.

    Attributes:
        step: The number of that step. Only differences are used, so it may wrap around. In a row's
            mark, the top bit is flipped whenever weight decay is so strong that it changes the
            row's sign. A row's step may also be `CURRENT`.
        tails: Sums of later learning rates, weighted by the decaying momentum. There are none
            without momentum, one with momentum, and two for Adam. RMSProp's momentum already
            includes the learning rate, so its tail counts each rate as 1.
        log_shrink: With weight decay, the logarithm of the total factor by which it has scaled a
            parameter so far.
    """

    step: jax.Array
    tails: tuple[jax.Array, ...]
    log_shrink: LogSum | None


class Constants(NamedTuple):
    """The hyperparameters that `catch_up` needs. It is given the state, but not the optimizer.

    Attributes:
        log_momentum: The logarithm of the decay rate of the momentum: ``b1``, or ``momentum``.
        log_averaging: The logarithm of the decay rate of the other moments: ``b2``, or RMSProp's
            ``decay``.
        outside_root: Adam's ``eps``.
        inside_root: Adam's ``eps_root``.
    """

    log_momentum: jax.Array
    log_averaging: jax.Array
    outside_root: jax.Array
    inside_root: jax.Array

    def log_ratios(self) -> tuple[jax.Array, jax.Array]:
        """For each of the two possible tails, the log of the ratio of successive weights."""
        return self.log_momentum, self.log_momentum - self.log_averaging / 2


class CatchUpState(NamedTuple):
    """The state of an optimizer with ``catch_up=True``.

    Attributes:
        inner_state: The state of the dense optimizer. Each row is as it was when that row was last
            brought up to date.
        row_marks: A `Mark` of when each row was last up to date. Each of its arrays is replaced by
            a tree like the parameters, of vectors with an entry for each row.
        latest: The mark of the last step. With a mask for weight decay, its sums are vectors with
            an entry for each leaf of the parameters.
        constants: The optimizer's constants.
    """

    inner_state: PyTree
    row_marks: Mark
    latest: Mark
    constants: Constants


def lagging_paths(state: PyTree) -> set[KeyPath]:
    """The leaves of the parameters whose rows may lag."""
    steps = (own.row_marks.step for own in states_within(state, CatchUpState))
    return {path for tree in steps for path, _ in jax.tree.leaves_with_path(tree)}
