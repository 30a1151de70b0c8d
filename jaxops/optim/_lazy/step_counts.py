"""The step count that seeds stochastic rounding, for optimizers that have no count of their own.

Without a count, a step that changes no element would be followed by the same random bits, and a
16-bit parameter would stop moving permanently.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops._jax.pytrees import PyTree
from jaxops.optim._row_rules import FtrlState
from jaxops.optim._trees import states_within

# The states whose count is known to grow at every step.
_COUNTING = (optax.ScaleByAdamState, optax.ScaleByScheduleState, FtrlState)


class RoundingState(NamedTuple):
    """The number of steps. It is the last element of the state of the optimizer that needs it."""

    rounding_count: jax.Array


def step_counts(state: PyTree) -> tuple[jax.Array, ...]:
    """The integer scalars of a state. They seed rounding, so that equal steps round differently."""
    arrays: list[PyTree] = [
        x for x in jax.tree.leaves(state) if isinstance(x, jax.Array | np.ndarray)
    ]
    return tuple(x for x in arrays if x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.integer))


def counts_steps(state: PyTree) -> bool:
    return any(states_within(state, kind) for kind in _COUNTING)


def first_count() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def with_count(state: PyTree, count: jax.Array | None) -> PyTree:
    """Add ``count`` to a state. A chain's tuple is extended, so ``state[0]`` stays as in optax."""
    if count is None:
        return state
    is_chain = type(state) is tuple and len(state) != 1
    return (*state, RoundingState(count)) if is_chain else (state, RoundingState(count))


def split_count(state: PyTree) -> tuple[PyTree, jax.Array | None]:
    """The inverse of `with_count`."""
    if not _has_count(state):
        return state, None
    return state[0] if len(state) == 2 else state[:-1], state[-1].rounding_count


def without_counts(state: PyTree) -> PyTree:
    """Remove each `RoundingState`, at any depth, to get the state of float32 parameters."""
    return jax.tree.map(lambda node: split_count(node)[0], state, is_leaf=_has_count)


def with_counts_like(like: PyTree, state: PyTree) -> PyTree:
    """``state``, with a count of zero wherever ``like`` has a count and ``state`` has none."""

    def complete(expected: PyTree, node: PyTree) -> PyTree:
        is_missing = _has_count(expected) and not _has_count(node)
        return with_count(node, first_count()) if is_missing else node

    return jax.tree.map(complete, like, state, is_leaf=_has_count)


def _has_count(state: PyTree) -> bool:
    return type(state) is tuple and bool(state) and isinstance(state[-1], RoundingState)
