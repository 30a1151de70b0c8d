"""Stacks of tables: arrays of shape ``(levels, rows, ...)``, whose first two axes number the rows.

Row ``i`` of level ``k`` has the number ``k * rows + i``. An optimizer's ``init`` sees no loss, so
whether an array can be a stack follows from its shape alone.
"""

import math
from typing import NamedTuple

import jax

from jaxops._base.checks import MAX_HEIGHT
from jaxops._jax import sharding
from jaxops._jax.shapes import Shape


class StackRows(NamedTuple):
    """The numbers of some rows of a stack, as opposed to entries of its first axis."""

    numbers: jax.Array


def has_stack_shape(shape: Shape) -> bool:
    """Whether the second axis is longer than the first, and than a row is wide."""
    if len(shape) < 3 or not all(isinstance(size, int) for size in shape):
        return False
    return shape[1] > max(shape[0], math.prod(shape[2:])) and shape[0] > 0


def row_axes(shape: Shape) -> Shape:
    """The shape of an array with one number for each row of a parameter of this shape."""
    return shape[:2] if has_stack_shape(shape) else shape[:1]


def can_flatten(x: jax.Array) -> bool:
    """Whether `flattened` moves no data between devices, and gives rows that int32 can number."""
    return not any(sharding.spec(x)[:2]) and x.shape[0] * x.shape[1] <= MAX_HEIGHT


def flattened(x: jax.Array) -> jax.Array:
    """A stack, or its state, as one table."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def unflattened(x: jax.Array, levels: int | None) -> jax.Array:
    """The inverse of `flattened`, if there are levels.

    XLA copies an array that a kernel or a loop writes through a reshape. So a back end undoes the
    reshape before it writes, and XLA cancels the two.
    """
    return x if levels is None else x.reshape(levels, len(x) // levels, *x.shape[1:])
