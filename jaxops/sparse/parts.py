"""The form in which the library computes on a row-sparse array."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.dtypes import past_end_value
from jaxops._base.summation import Summands
from jaxops._jax.pytrees import PyTree
from jaxops.sparse.roles import MaybeTracedRole, Role, refuse_change_of_final_update


class FusedAddition(NamedTuple):
    """A table and ``table + update``, which the optimizer's own kernel can write in place."""

    table: jax.Array
    total: jax.Array


@dataclass(frozen=True, eq=False)
class Parts:
    """The contents of a `SelectedRows`, with int32 rows. This is not a pytree.

    The last five fields are hints for optimization. No result depends on them, and they are lost
    when a `SelectedRows` is flattened.

    Attributes:
        rows: The row of each slot, after any batch axes.
        height: The number of rows of the dense array.
        value: The value of each slot.
        role: Whether this is an optimizer's update, and of what kind.
        step: For an update, the optimizer's step count, which seeds stochastic rounding.
        levels: For a stack of tables, the number of tables. ``height`` is then their total height.
        caught_up: Whether `optim.catch_up` has just been given all of these rows.
        zeroed: Whether every slot is known to be empty, as after ``optax.freeze``. The write is
            then skipped: such slots do not depend on the reads of the table, so XLA could not order
            the write after the reads, and would copy the table.
        merged: Whether the rows are known to be merged, which saves a sort.
        summands: The terms that ``rows`` and ``value`` were summed from. Under ``jit``, if only an
            optimizer reads a gradient, its kernel sums these terms, and dead-code elimination
            removes ``value``.
        fused: For an update, its sum with the table. If the user only adds the update to that same
            table, dead-code elimination removes ``value``.
    """

    rows: jax.Array
    height: int
    value: jax.Array
    role: MaybeTracedRole = Role.PLAIN
    step: int | jax.Array = 0
    levels: int | None = None
    caught_up: bool = False
    zeroed: bool = False
    merged: bool = False
    summands: Summands | None = None
    fused: FusedAddition | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape[:-1], *self.row_axes, *self.value.shape[self.rows.ndim :])

    @property
    def row_axes(self) -> tuple[int, ...]:
        return (self.height,) if self.levels is None else (self.levels, self.height // self.levels)

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """`shape`, with the first two axes of a stack of tables reshaped into one."""
        return (*self.rows.shape[:-1], self.height, *self.value.shape[self.rows.ndim :])

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def is_empty(self) -> bool:
        """Whether it is known while tracing that no row has a value."""
        return self.zeroed or self.rows.size == 0

    def with_slots(self, rows: jax.Array, value: jax.Array, *, merged: bool = False) -> "Parts":
        """Replace the slots, and drop the hints that depend on their values.

        The new rows must be among the old ones, because `caught_up` and `zeroed` are kept.
        """
        return replace(self, rows=rows, value=value, merged=merged, summands=None, fused=None)

    def like(self, other: "Parts") -> "Parts":
        """Copy the role, the step count and the levels from ``other``."""
        return replace(self, role=other.role, step=other.step, levels=other.levels)

    def nan_if(self, is_wrong: jax.Array) -> "Parts":
        """Make every value NaN if ``is_wrong``, because a traced condition cannot raise."""
        value = jnp.where(is_wrong, past_end_value(self.dtype), self.value)
        return self.with_slots(self.rows, value, merged=self.merged)

    def changeable(self, op: str) -> "Parts":
        """Check that the values may be changed, which those of a `Role.FINAL` update may not.

        For such an update this raises a TypeError, or returns NaN values if the role is traced.
        """
        if not isinstance(self.role, Role):
            return self.nan_if(self.role == Role.FINAL.value)
        if self.role is Role.FINAL:
            refuse_change_of_final_update(op)
        return self

    def over_batch(self, fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """``fun``, mapped over the batch axes."""
        for _ in self.rows.shape[:-1]:
            fun = jax.vmap(fun)
        return fun
