"""The state of an optimizer with ``catch_up=True``, whose rows may lag behind the latest step."""

from typing import NamedTuple

import jax

from jaxops._jax.pytrees import KeyPath, PyTree
from jaxops.optim._log_sums import LogSum
from jaxops.optim._trees import states_within

# In place of the step of every row of a parameter, this says that none of them lags. A parameter
# with dense gradients keeps it from step to step, so its marks need no work.
CURRENT = -1
# Within an update, this replaces `CURRENT` in the rows that have just taken a sparse step.
JUST_STEPPED = -2


class Mark(NamedTuple):
    """Where the optimizer stood at some step.

    Attributes:
        step: The number of that step. Only differences count, so it may wrap around. A row's top
            bit is flipped whenever weight decay is so strong that it changes that row's sign.
            A row's step may also be `CURRENT`.
        tails: None for plain RMSProp, one with momentum, and two for Adam.
        log_shrink: With weight decay, the logarithm of what it has scaled a parameter by.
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


def lagging_paths(state: PyTree) -> set[KeyPath]:
    """The leaves of the parameters whose rows may lag."""
    steps = (own.row_marks.step for own in states_within(state, CatchUpState))
    return {path for tree in steps for path, _ in jax.tree.leaves_with_path(tree)}
